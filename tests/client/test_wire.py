import subprocess
import sys

import msgpack
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from lbm_jax import LbmError
from lbm_jax.client import wire

ARRAYS = arrays.arrays(st.sampled_from(["<f4", ">f8", "u1", "?", "<i8"]), arrays.array_shapes(min_dims=0, min_side=0))


@given(ARRAYS, st.text(st.characters(codec="utf-8")))
def test_a_message_round_trips(array, text):
    found = wire.unpack(wire.pack({"a": [array.T], "text": text}))
    np.testing.assert_array_equal(found["a"][0], array.T, strict=True)
    assert found["text"] == text


@given(st.integers(0, 60), st.binary(min_size=1, max_size=3))
def test_a_damaged_message_is_read_or_refused(place, junk):
    whole = wire.pack({"a": np.arange(3, dtype="f")})
    try:
        found = wire.unpack(whole[:place] + junk + whole[place + len(junk) :])
    except LbmError:
        return
    assert len(wire.pack(found)) < 2 * len(whole)


@pytest.mark.parametrize(
    "value",
    [
        {b"__ndarray__": True, b"data": bytes(8), b"dtype": "O", b"shape": [1]},
        {b"__ndarray__": True, b"data": bytes(8), b"dtype": "<f4", b"shape": [10**9, 10**9]},
        {b"__ndarray__": True},
        [[0] * 1000] * 1000,
    ],
    ids=["objects", "wrong shape", "no data", "too many items"],
)
def test_a_wrong_array_or_too_much_is_refused(value):
    with pytest.raises(LbmError, match="cannot be read"):
        wire.unpack(msgpack.packb(value))


def test_the_client_imports_only_its_four_libraries():
    code = """
import sys
class Only:
    def find_spec(self, name, *_):
        allowed = {*sys.stdlib_module_names, "lbm_jax", "numpy", "scipy", "msgpack", "websockets"}
        if name.partition(".")[0] not in allowed and not name.startswith("_"):
            raise ModuleNotFoundError(name)
sys.meta_path.insert(0, Only())
from lbm_jax import ChunkExecutor, RemotePolicy
try:
    from lbm_jax import Policy
except ModuleNotFoundError:
    print("no Policy")
"""
    assert subprocess.check_output([sys.executable, "-c", code]) == b"no Policy\n"
