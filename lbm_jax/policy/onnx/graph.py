"""Builds ONNX graphs whose weights lie in one shared file, as float32 or as 8-bit integers."""

import hashlib
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO, Literal, NamedTuple

import numpy as np
import onnx
import scipy.linalg
from jaxtyping import Float
from onnx import helper, numpy_helper

OPSET = 21

# How the large matmuls are computed. TensorRT takes 8-bit weights that are restored to floats. It has no operator for
# 8-bit inputs as well, with which a CPU is two to three times as fast.
Form = Literal["float", "int8_weights", "int8"]

_INLINE_BYTES = 1024  # Shapes and axes must be in the graph itself, for shape inference.
_ALIGNMENT = 4096
_ROTATED = 64  # Features. Rotating them in such blocks adds a few percent to a matmul.


class Tensor(NamedTuple):
    """Names a value that the graph computes."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype


class Quantisable(np.ndarray):
    """Marks a matrix that may be stored in 8 bits."""


Value = Tensor | np.ndarray


class WeightFile:
    """Appends arrays to an open file, each distinct one once, so that several graphs can share them."""

    def __init__(self, file: BinaryIO, name: str) -> None:
        self._file = file
        self._name = name
        self._offsets: dict[bytes, int] = {}

    def initializer(self, name: str, array: np.ndarray) -> onnx.TensorProto:
        """Returns the entry of a graph for this array."""
        if array.nbytes <= _INLINE_BYTES:
            return numpy_helper.from_array(array, name)
        content = np.ascontiguousarray(array).data
        if (digest := hashlib.sha256(content).digest()) not in self._offsets:
            self._file.write(bytes(-self._file.tell() % _ALIGNMENT))
            self._offsets[digest] = self._file.tell()
            self._file.write(content)
        kind = helper.np_dtype_to_tensor_dtype(array.dtype)
        entry = onnx.TensorProto(name=name, data_type=kind, dims=array.shape, data_location=onnx.TensorProto.EXTERNAL)
        for key, value in {"location": self._name, "offset": self._offsets[digest], "length": array.nbytes}.items():
            entry.external_data.add(key=key, value=str(value))
        return entry


class Graph:
    """Collects the nodes of one graph, or of a loop's body within another."""

    def __init__(self, weights: WeightFile, form: Form, numbers: Iterator[int] | None = None) -> None:
        self._form = form
        self._weights = weights
        self._numbers = numbers or itertools.count()
        self._nodes: list[onnx.NodeProto] = []
        self._initializers: list[onnx.TensorProto] = []

    def body(self) -> "Graph":
        """Returns an empty graph for a loop, whose nodes may use this one's tensors."""
        return Graph(self._weights, self._form, self._numbers)

    def tensor(self, shape: Sequence[int], dtype: Any) -> Tensor:
        """Returns a tensor with a new name."""
        return Tensor(f"t{next(self._numbers)}", tuple(shape), np.dtype(dtype))

    def node(self, operator: str, inputs: Sequence[Value], outputs: Sequence[Tensor], **attributes: Any) -> None:
        """Adds an operator. The arrays among its inputs become the graph's constants."""
        names = [each.name if isinstance(each, Tensor) else self._constant(each) for each in inputs]
        self._nodes.append(helper.make_node(operator, names, [each.name for each in outputs], **attributes))

    def add(
        self, operator: str, inputs: Sequence[Value], shape: Sequence[int], dtype: Any = None, **attributes: Any
    ) -> Tensor:
        """Adds an operator with one output of this shape. Its type is by default that of the first input."""
        output = self.tensor(shape, dtype or inputs[0].dtype)
        self.node(operator, inputs, [output], **attributes)
        return output

    def reshape(self, value: Value, shape: Sequence[int]) -> Value:
        """Returns the value in another shape."""
        if isinstance(value, np.ndarray):
            return value.reshape(shape)
        return value if value.shape == tuple(shape) else self.add("Reshape", [value, integers(shape)], shape)

    def expand(self, value: Value, shape: Sequence[int]) -> Value:
        """Returns the value broadcast to a shape."""
        if isinstance(value, np.ndarray):
            return np.broadcast_to(value, shape, subok=True)
        return value if value.shape == tuple(shape) else self.add("Expand", [value, integers(shape)], shape)

    def transpose(self, value: Value, axes: Sequence[int]) -> Value:
        """Returns the value with its axes in this order. It moves no data where only axes of size 1 change places."""
        if isinstance(value, np.ndarray):
            return value.transpose(axes)
        shape = [value.shape[axis] for axis in axes]
        if (long := [axis for axis in axes if value.shape[axis] > 1]) == sorted(long):
            return self.reshape(value, shape)
        return self.add("Transpose", [value], shape, perm=list(map(int, axes)))

    def cast(self, value: Value, dtype: Any) -> Value:
        """Returns the value in another type."""
        if isinstance(value, np.ndarray) or value.dtype == dtype:
            return value.astype(dtype) if isinstance(value, np.ndarray) else value
        return self.add("Cast", [value], value.shape, dtype, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def linear(self, rows: Value, matrix: Float[np.ndarray, "inputs outputs"]) -> Value:
        """Multiplies rows by constant weights. In 8 bits, each output's scale maps its largest weight to 127."""
        shape = rows.shape[0], matrix.shape[1]
        if self._form == "float" or not isinstance(matrix, Quantisable):
            return self.add("MatMul", [rows, matrix], shape)
        # Both factors are rotated alike. That keeps the product, and spreads a few large features over all the others.
        rotation = _hadamard(math.gcd(len(matrix), _ROTATED))
        blocks = self.reshape(rows, (math.prod(rows.shape) // len(rotation), len(rotation)))
        rows = self.reshape(self.add("MatMul", [blocks, rotation], blocks.shape), rows.shape)
        matrix = (rotation @ matrix.reshape(-1, len(rotation), shape[1])).reshape(matrix.shape)
        scales = np.maximum(np.abs(matrix).max(axis=0), 1e-20) / 127
        levels = np.rint(matrix / scales).astype(np.int8)
        if self._form == "int8_weights":
            zeros = np.zeros(shape[1], np.int8)  # Optional, but ONNX Runtime's exact x86 kernels fail without them.
            restored = self.add("DequantizeLinear", [levels, scales, zeros], matrix.shape, np.float32, axis=1)
            return self.add("MatMul", [rows, restored], shape)
        # Each row has its own scale, since a few tokens of a pretrained ViT are far larger than the others.
        largest = self.add("ReduceMax", [self.add("Abs", [rows], rows.shape), integers([1])], (shape[0], 1))
        largest = self.add("Max", [largest, np.array(1e-20, np.float32)], largest.shape)
        zero = np.array(128, np.uint8)
        within_one = self.add("Div", [rows, largest], rows.shape)
        rounded = self.add("QuantizeLinear", [within_one, np.array(1 / 127, np.float32), zero], rows.shape, np.uint8)
        sums = self.cast(self.add("MatMulInteger", [rounded, levels, zero], shape, np.int32), np.float32)
        return self.add("Mul", [self.add("Mul", [sums, scales / 127], shape), largest], shape)

    def finish(self, inputs: Sequence[Tensor], outputs: Sequence[Value]) -> onnx.GraphProto:
        """Returns the graph with these inputs and outputs."""
        # An output must be a node's own, and not an input, a constant or a tensor of the enclosing graph.
        results = [self.add("Identity", [each], each.shape) for each in outputs]
        name = f"graph{next(self._numbers)}"
        taken = list(map(_described, inputs))
        return helper.make_graph(self._nodes, name, taken, list(map(_described, results)), self._initializers)

    def _constant(self, array: np.ndarray) -> str:
        name = f"c{next(self._numbers)}"
        self._initializers.append(self._weights.initializer(name, array))
        return name


def integers(values: Any) -> np.ndarray:
    """Returns shapes, axes or positions in the type that ONNX takes for them."""
    return np.array(values, np.int64)


def to_model(graph: onnx.GraphProto) -> onnx.ModelProto:
    """Returns a model that declares the oldest file version with its operators, so that older runtimes open it."""
    return helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", OPSET)], producer_name="lbm-jax")


def _hadamard(size: int) -> Float[np.ndarray, "size size"]:
    """Returns the orthonormal, symmetric Hadamard matrix of a power of two."""
    return (scipy.linalg.hadamard(size) / math.sqrt(size)).astype(np.float32)


def _described(tensor: Tensor) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(tensor.name, helper.np_dtype_to_tensor_dtype(tensor.dtype), tensor.shape)
