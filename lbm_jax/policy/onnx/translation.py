"""Translates a traced JAX function into standard ONNX operators, so that a network needs no second implementation.

Whatever depends only on the weights is computed here, once. A broadcast value keeps its axes of size 1 until an
operator needs it whole, since ONNX's element-wise operators broadcast by themselves.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import onnx
from jax.extend import core

from lbm_jax.errors import LbmError
from lbm_jax.policy.onnx.graph import Form, Graph, Tensor, Value, WeightFile, integers, to_model

_ELEMENTWISE = {
    **{name: name.title() for name in ("abs", "add", "and", "asinh", "ceil", "cos", "div", "erf", "exp", "floor")},
    **{name: name.title() for name in ("log", "max", "min", "mul", "neg", "not", "or", "pow", "sign", "sin")},
    **{"sqrt": "Sqrt", "sub": "Sub", "tanh": "Tanh", "add_any": "Add", "logistic": "Sigmoid"},
    **{"eq": "Equal", "ge": "GreaterOrEqual", "gt": "Greater", "le": "LessOrEqual", "lt": "Less"},
}
_REDUCTIONS = {"sum": "ReduceSum", "max": "ReduceMax", "min": "ReduceMin", "or": "ReduceMax", "and": "ReduceMin"}
_CALLS = {"jit": "jaxpr", "remat2": "jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}
_UNCHANGED = "copy", "stop_gradient", "optimization_barrier"


def translate(
    function: Callable[[Any, dict[str, Any]], Any],
    constants: Any,
    inputs: Mapping[str, np.ndarray],
    file: WeightFile,
    form: Form,
) -> onnx.ModelProto:
    """Returns `function(constants, inputs)` as a model for inputs of these names, shapes and types."""
    traced = jax.make_jaxpr(function)(constants, dict(inputs))
    graph = Graph(file, form)
    tensors = [Tensor(name, inputs[name].shape, inputs[name].dtype) for name in sorted(inputs)]
    outputs = _call(graph, traced, [*map(np.asanyarray, jax.tree.leaves(constants)), *tensors])
    whole = [graph.expand(value, each.shape) for value, each in zip(outputs, traced.out_avals, strict=True)]
    return to_model(graph.finish(tensors, whole))


def _call(graph: Graph, function: Any, arguments: Sequence[Value]) -> list[Value]:
    """Adds a jaxpr's equations to the graph, and returns its results."""
    jaxpr = getattr(function, "jaxpr", function)
    given = [*map(np.asarray, getattr(function, "consts", ())), *arguments]
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], given, strict=True))

    def read(variable: Any) -> Value:
        kind = variable.aval.dtype
        return np.asarray(variable.val, kind) if isinstance(variable, core.Literal) else values[variable]

    for equation in jaxpr.eqns:
        results = _equation(graph, equation, list(map(read, equation.invars)))
        values.update(zip(equation.outvars, results if isinstance(results, list) else [results], strict=True))
    return list(map(read, jaxpr.outvars))


def _equation(graph: Graph, equation: Any, inputs: list[Value]) -> Value | list[Value]:
    name = equation.primitive.name
    if name in _CALLS:
        return _call(graph, equation.params[_CALLS[name]], inputs)
    if name in _UNCHANGED:
        return inputs
    result = equation.outvars[0].aval
    if name == "broadcast_in_dim":
        sizes = dict(zip(equation.params["broadcast_dimensions"], inputs[0].shape, strict=False))
        return graph.reshape(inputs[0], [sizes.get(axis, 1) for axis in range(result.ndim)])
    if (name in ("and", "or", "not") and result.dtype != bool) or result.dtype.name == "bfloat16":
        raise _unsupported(f"{name} of {result.dtype}")
    is_constant = all(isinstance(each, np.ndarray) for each in inputs)
    if not is_constant and (found := _elementwise(graph, name, inputs, result.dtype, equation.params)) is not None:
        return found
    whole = [graph.expand(value, each.aval.shape) for value, each in zip(inputs, equation.invars, strict=True)]
    if is_constant:
        computed = equation.primitive.bind(*whole, **equation.params)
        return list(map(np.asarray, computed)) if equation.primitive.multiple_results else np.asarray(computed)
    if (operator := _REDUCTIONS.get(name.removeprefix("reduce_"))) and name.startswith("reduce_"):
        numbers = graph.cast(whole[0], np.int32) if result.dtype == bool else whole[0]
        axes = integers(equation.params["axes"])
        reduced = graph.add(operator, [numbers, axes], result.shape, keepdims=0, noop_with_empty_axes=1)
        return graph.cast(reduced, result.dtype)
    if name == "scan":
        return _scan(graph, whole, [each.aval.shape for each in equation.outvars], **equation.params)
    if name not in _RULES:
        raise _unsupported(name)
    return _RULES[name](graph, whole, result.shape, **equation.params)


def _unsupported(what: str) -> LbmError:
    return LbmError(f"--format: the model uses JAX's {what}, which the ONNX export lacks. Export it without the flag.")


def _elementwise(graph: Graph, name: str, inputs: list[Value], dtype: Any, params: Mapping[str, Any]) -> Value | None:
    """Adds an element-wise primitive, or returns None if `name` is another kind."""

    def apply(operator: str, *values: Value) -> Tensor:
        # ONNX Runtime joins a bias with its 8-bit matmul only if the bias has one axis.
        flat = [
            each.ravel() if isinstance(each, np.ndarray) and each.shape[-1:] == (each.size,) else each
            for each in values
        ]
        shape = np.broadcast_shapes(*(each.shape for each in values))
        fits = np.broadcast_shapes(*(each.shape for each in flat)) == shape
        return graph.add(operator, flat if fits else values, shape, dtype)

    x = inputs[0]
    one = np.ones((), dtype)
    match name:
        case "convert_element_type":
            return graph.cast(x, dtype)
        case "select_n" if x.dtype == dtype == np.dtype(bool):
            return apply("Or", apply("And", x, inputs[2]), apply("And", apply("Not", x), inputs[1]))
        case "select_n" if x.dtype == bool:
            return apply("Where", x, inputs[2], inputs[1])
        case "ne":
            return apply("Not", apply("Equal", *inputs))
        case "square":
            return apply("Mul", x, x)
        case "integer_pow" if params["y"] > 0:
            return functools.reduce(functools.partial(apply, "Mul"), [x] * params["y"])
        case "integer_pow":
            return apply("Pow", x, params["y"] * one)
        case "rsqrt":
            return apply("Reciprocal", apply("Sqrt", x))
        case "erfc":
            return apply("Sub", one, apply("Erf", x))
        case "log1p":
            return apply("Log", apply("Add", x, one))
        case "clamp":
            return apply("Min", apply("Max", inputs[1], x), inputs[2])
        case "round" if params["rounding_method"] == jax.lax.RoundingMethod.TO_NEAREST_EVEN:
            return apply("Round", x)
    return apply(_ELEMENTWISE[name], *inputs) if name in _ELEMENTWISE else None


Shape = tuple[int, ...]


def _reshape(graph: Graph, inputs: list[Value], shape: Shape, **params: Any) -> Value:
    order = params.get("dimensions") if "new_sizes" in params else None  # For a squeeze, that key means another thing.
    return graph.reshape(graph.transpose(inputs[0], order) if order else inputs[0], shape)


def _transpose(graph: Graph, inputs: list[Value], shape: Shape, permutation: Shape) -> Value:
    return graph.transpose(inputs[0], permutation)


def _concatenate(graph: Graph, inputs: list[Value], shape: Shape, dimension: int) -> Value:
    return graph.add("Concat", inputs, shape, axis=dimension)


def _stack(graph: Graph, inputs: list[Value], shape: Shape, axis: int) -> Value:
    parts = [graph.reshape(each, (*shape[:axis], 1, *shape[axis + 1 :])) for each in inputs]
    return graph.add("Concat", parts, shape, axis=axis)


def _split(graph: Graph, inputs: list[Value], shape: Shape, sizes: Sequence[int], axis: int) -> list[Value]:
    parts = [graph.tensor((*shape[:axis], int(size), *shape[axis + 1 :]), inputs[0].dtype) for size in sizes]
    graph.node("Split", [inputs[0], integers(sizes)], parts, axis=axis)
    return list(parts)


def _unstack(graph: Graph, inputs: list[Value], shape: Shape, axis: int) -> list[Value]:
    parts = _split(graph, inputs, inputs[0].shape, [1] * inputs[0].shape[axis], axis)
    return [graph.reshape(each, shape) for each in parts]


def _slice(
    graph: Graph, inputs: list[Value], shape: Shape, start_indices: Shape, limit_indices: Shape, strides: Shape | None
) -> Value:
    bounds = start_indices, limit_indices, range(len(shape)), strides or [1] * len(shape)
    return graph.add("Slice", [inputs[0], *map(integers, bounds)], shape)


def _dynamic_slice(graph: Graph, inputs: list[Value], shape: Shape, slice_sizes: Shape) -> Value:
    """Gathers along each axis that is cut. Unlike a Slice with computed bounds, that keeps every shape known."""
    value, *starts = inputs
    for axis, (start, size) in enumerate(zip(starts, shape, strict=True)):
        if spare := value.shape[axis] - size:
            first = _clipped(graph, graph.cast(start, np.int64), integers(spare))
            places = graph.add("Add", [first, integers(range(size))], [size])
            value = graph.add("Gather", [value, places], (*shape[: axis + 1], *value.shape[axis + 1 :]), axis=axis)
    return value


def _clipped(graph: Graph, places: Value, last: np.ndarray) -> Value:
    return graph.add("Min", [graph.add("Max", [places, integers(0)], places.shape), last], places.shape)


def _pad(graph: Graph, inputs: list[Value], shape: Shape, padding_config: Sequence[Shape]) -> Value:
    before, after, between = zip(*padding_config, strict=True)
    if any(between):
        raise _unsupported("interior padding")
    return graph.add("Pad", [inputs[0], integers(before + after), inputs[1]], shape)


def _gather(
    graph: Graph, inputs: list[Value], shape: Shape, dimension_numbers: Any, slice_sizes: Shape, **params: Any
) -> Value:
    """Picks single places along some axes, and keeps the others whole."""
    value, places = inputs
    numbers = dimension_numbers
    picked = [*numbers.operand_batching_dims, *numbers.start_index_map]
    kept = [axis for axis in range(len(value.shape)) if axis not in picked]
    if any(slice_sizes[axis] != (size if axis in kept else 1) for axis, size in enumerate(value.shape)):
        raise _unsupported("gather of windows")
    batch = places.shape[:-1]
    last = integers([value.shape[axis] - 1 for axis in numbers.start_index_map])
    columns = [np.indices(batch, np.int64)[axis][..., None] for axis in numbers.start_indices_batching_dims]
    places = graph.cast(places, np.int64)
    clipped = _clipped(graph, places, last)
    index = graph.add("Concat", [*columns, clipped], (*batch, len(picked)), axis=-1)
    sizes = [value.shape[axis] for axis in kept]
    rows = graph.add("GatherND", [graph.transpose(value, picked + kept), index], (*batch, *sizes))
    if params["mode"] == jax.lax.GatherScatterMode.FILL_OR_DROP:
        inside = graph.cast(graph.add("Equal", [places, clipped], places.shape, bool), np.int32)
        inside = graph.cast(graph.add("ReduceMin", [inside, integers([-1])], (*batch, 1)), bool)
        choices = [graph.reshape(inside, (*batch, *[1] * len(kept))), rows, np.array(params["fill_value"], rows.dtype)]
        rows = graph.add("Where", choices, rows.shape, rows.dtype)
    order = [axis for axis in range(len(shape)) if axis not in numbers.offset_dims] + list(numbers.offset_dims)
    return graph.transpose(graph.reshape(rows, [shape[axis] for axis in order]), np.argsort(order).tolist())


def _dot(graph: Graph, inputs: list[Value], shape: Shape, dimension_numbers: Any, **params: Any) -> Value:
    contracted, batched = dimension_numbers
    factors = []
    for side, value in enumerate(inputs):
        free = [axis for axis in range(len(value.shape)) if axis not in (*contracted[side], *batched[side])]
        groups = [contracted[side], free] if side else [free, contracted[side]]
        ordered = graph.transpose(value, [*batched[side], *groups[0], *groups[1]])
        sizes = [math.prod(value.shape[axis] for axis in group) for group in groups]
        factors.append(graph.reshape(ordered, [*shape[: len(batched[side])], *sizes]))
    left, right = factors
    if isinstance(right, np.ndarray) and right.ndim == 2:
        return graph.reshape(graph.linear(left, right), shape)
    return graph.reshape(graph.add("MatMul", [left, right], (*left.shape[:-1], right.shape[-1])), shape)


def _convolve(graph: Graph, inputs: list[Value], shape: Shape, dimension_numbers: Any, **params: Any) -> Value:
    if max(params["lhs_dilation"]) > 1 or params["batch_group_count"] > 1:
        raise _unsupported("transposed or batch-grouped convolution")
    image_axes, kernel_axes, axes = dimension_numbers
    before, after = zip(*params["padding"], strict=True)
    result = graph.add(
        "Conv",
        [graph.transpose(inputs[0], image_axes), graph.transpose(inputs[1], kernel_axes)],
        [shape[axis] for axis in axes],
        strides=params["window_strides"],
        pads=list(map(int, before + after)),
        dilations=params["rhs_dilation"],
        group=params["feature_group_count"],
    )
    return graph.transpose(result, np.argsort(axes).tolist())


def _max_pool(graph: Graph, inputs: list[Value], shape: Shape, window_dimensions: Shape, **params: Any) -> Value:
    """Pools a batch of images whose channels come last."""
    dilations = *params["base_dilation"], *params["window_dilation"]
    if len(shape) != 4 or window_dimensions[::3] != (1, 1) or max(dilations) > 1:
        raise _unsupported("pooling over other axes than an image's")
    before, after = zip(*params["padding"][1:3], strict=True)
    pooled = graph.add(
        "MaxPool",
        [graph.transpose(inputs[0], (0, 3, 1, 2))],
        (shape[0], shape[3], *shape[1:3]),
        kernel_shape=window_dimensions[1:3],
        strides=params["window_strides"][1:3],
        pads=list(map(int, before + after)),
    )
    return graph.transpose(pooled, (0, 2, 3, 1))


def _scan(
    graph: Graph, inputs: list[Value], shapes: list[Shape], jaxpr: Any, length: int, **params: Any
) -> list[Value]:
    """Adds a Loop. Unrolled, each Euler step would make the runtime pack its own copy of the weights."""
    if params["reverse"]:
        raise _unsupported("reversed scan")
    # The scanned inputs and the stacked outputs have one more axis than the body's. They come last.
    end = sum(len(each.shape) == own.ndim for each, own in zip(inputs, jaxpr.in_avals, strict=True))
    first = end - sum(len(each) == own.ndim for each, own in zip(shapes, jaxpr.out_avals, strict=True))
    body = graph.body()
    step = body.tensor((), np.int64)
    goes_on = body.tensor((), bool)
    carried = [body.tensor(each.shape, each.dtype) for each in inputs[first:end]]
    slices = [body.add("Gather", [each, step], each.shape[1:]) for each in inputs[end:]]
    results = _call(body, jaxpr, [*inputs[:first], *carried, *slices])
    results = [body.expand(value, each.shape) for value, each in zip(results, jaxpr.out_avals, strict=True)]
    outputs = [graph.tensor(each.shape, each.dtype) for each in carried]
    outputs += [graph.tensor((length, *each.shape), each.dtype) for each in results[len(carried) :]]
    loop = body.finish([step, goes_on, *carried], [goes_on, *results])
    graph.node("Loop", [integers(length), np.array(True), *inputs[first:end]], outputs, body=loop)
    return list(outputs)


_RULES: dict[str, Callable[..., Value | list[Value]]] = {
    "concatenate": _concatenate,
    "conv_general_dilated": _convolve,
    "dot_general": _dot,
    "dynamic_slice": _dynamic_slice,
    "gather": _gather,
    "pad": _pad,
    "reduce_window_max": _max_pool,
    "reshape": _reshape,
    "slice": _slice,
    "split": _split,
    "squeeze": _reshape,
    "stack": _stack,
    "transpose": _transpose,
    "unstack": _unstack,
}
