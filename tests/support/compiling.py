"""The environment of a process whose model is so small that compiling it takes longer than running it.

`make test` sets the same for all quick tests. The learning checks compile as users do.
"""

QUICKLY = {
    "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
    "XLA_FLAGS": "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1",
}
