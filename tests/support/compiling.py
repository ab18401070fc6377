"""The environment of a process whose model is so small that compiling it takes longer than running it.

`make test` runs this file to set the same for all quick tests. The learning checks compile as users do.
"""

import importlib.metadata

_FLAGS = "--xla_cpu_parallel_codegen_split_count=1"
if importlib.metadata.version("jaxlib").startswith("0.10."):  # 0.12 aborts at this flag, which it no longer knows.
    _FLAGS += " --xla_cpu_use_fusion_emitters=false"

QUICKLY = {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1", "XLA_FLAGS": _FLAGS}

if __name__ == "__main__":
    print(_FLAGS)
