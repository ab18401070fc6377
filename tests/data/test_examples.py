import zlib
from pathlib import Path

import numpy as np
import pytest
from tensorflow_datasets.proto import tf_example_pb2

from lbm_jax import LbmError
from lbm_jax.data.datasets.base import Feature, Split
from lbm_jax.data.datasets.rlds.examples import StoredEpisode

PAIR = np.array([1 + 1e-12, -2])  # More digits than the float32 lists keep.
RAW, PACKED = (Feature("tensor", (2,), "float64", encoding) for encoding in ("bytes", "zlib"))
NAMES = Feature("text", ragged=True)


def decode(feature, lists):
    """The feature `x` of an episode of two steps."""
    example = tf_example_pb2.Example()
    for key, values in ({"flag": [0, 1]} | lists).items():
        stored = example.features.feature[f"steps/{key}"]
        (stored.bytes_list if isinstance(values[0], bytes) else stored.int64_list).value.extend(values)
    split = Split(Path(), (), {"flag": Feature("tensor", (), "bool"), "x": feature}, {})
    return StoredEpisode(split, Path("my shard"), example.SerializeToString()).values("steps/x", feature)


@pytest.mark.parametrize(("feature", "blob"), [(RAW, PAIR.tobytes()), (PACKED, zlib.compress(PAIR.tobytes()))])
def test_tensors_stored_as_bytes_keep_every_bit(feature, blob):
    np.testing.assert_array_equal(decode(feature, {"x": [blob, blob]}), [PAIR, PAIR])


def test_a_sequence_inside_a_step_is_split_by_its_lengths():
    steps = decode(NAMES, {"x/ragged_flat_values": [b"a", b"b"], "x/ragged_row_lengths_0": [2, 0]})
    assert list(map(list, steps)) == [["a", "b"], []]


@pytest.mark.parametrize(
    ("feature", "lists"),
    [
        (RAW, {"x": [PAIR.tobytes()]}),
        (RAW, {"x": [bytes(8), bytes(24)]}),
        (PACKED, {"x": [b"not zlib"] * 2}),
        (PACKED, {"x": [zlib.compress(bytes(10**6))] * 2}),
        (Feature("image", (2, 2, 1), "uint16"), {"x": [b"not an image"] * 2}),
        (NAMES, {"x/ragged_flat_values": [b"a"], "x/ragged_row_lengths_0": [1, 1]}),
    ],
)
def test_values_that_contradict_the_schema_name_the_shard(feature, lists):
    with pytest.raises(LbmError, match="my shard"):
        decode(feature, lists)
