"""The most bytes that a traced program holds at once, if each array is freed after its last use."""

import math
from typing import Any

from jax.extend import core

# A compiler computes these inside whatever uses them.
_FREE = {"broadcast_in_dim", "iota", "reshape", "squeeze", "stop_gradient"}


def peak_bytes(jaxpr: Any) -> int:
    """With its results and without its arguments. It knows nothing of fusion, padding or a compiler's own order."""
    last_use = {id(each): place for place, step in enumerate(jaxpr.eqns) for each in step.invars}
    last_use |= {id(each): len(jaxpr.eqns) for each in jaxpr.outvars}
    live: dict[int, int] = {}
    peak = 0
    for place, step in enumerate(jaxpr.eqns):
        made = {id(each): _bytes(each) for each in step.outvars}
        if step.primitive.name in _FREE:
            made = {id(step.outvars[0]): sum(map(_bytes, step.invars))}
        inner = max(map(peak_bytes, core.jaxprs_in_params(step.params)), default=0)
        # A loop fills its results while its body runs. Any other call's results are among those of its body.
        during = inner + sum(made.values()) if step.primitive.name == "scan" else max(inner, sum(made.values()))
        peak = max(peak, sum(live.values()) + during)
        live = {name: size for name, size in (live | made).items() if last_use.get(name, -1) > place}
    return peak


def _bytes(variable: Any) -> int:
    return math.prod(variable.aval.shape) * variable.aval.dtype.itemsize
