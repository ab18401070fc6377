import numpy as np
import pytest
from array_record.python.array_record_module import ArrayRecordWriter
from hypothesis import example, given
from hypothesis import strategies as st

from lbm_jax import LbmError, open_dataset
from lbm_jax.data.datasets.rlds.arrayrecord import ArrayRecordFile, unpack_chunk
from lbm_jax.data.sources.source import open_source
from tests.support import toys

# Near 65,426 bytes the first chunk ends at a block's edge, or the second one's header straddles it.
SIZES = st.lists(st.integers(0, 100) | st.integers(65_380, 65_440) | st.integers(0, 200_000), min_size=1, max_size=5)
OPTIONS = st.sampled_from(["uncompressed", "zstd", "brotli:1", "snappy", "zstd,pad_to_block_boundary"])


@pytest.fixture(scope="module")
def shard(tmp_path_factory):
    return tmp_path_factory.mktemp("array_record") / "shard"


def write(shard, payloads, options):
    writer = ArrayRecordWriter(str(shard), options)
    for payload in payloads:
        writer.write(payload)
    writer.close()
    return shard.read_bytes()


@given(SIZES, st.integers(1, 3), OPTIONS)
@example([65_427, 10], 1, "uncompressed")
@example([65_428, 10], 1, "uncompressed")
@example([65_426, 10], 1, "uncompressed")
def test_each_record_lies_where_it_is_said_to(shard, sizes, group, options):
    payloads = list(map(np.random.default_rng(0).bytes, sizes))
    stored = write(shard, payloads, f"group_size:{group},{options}")
    records = list(ArrayRecordFile(shard, len(stored)))
    assert [record.content for record in records] == payloads
    for content, offset, (start, length) in records:
        assert bytes(unpack_chunk(stored[start : start + length], start)[offset : offset + len(content)]) == content


@given(st.integers(64, 1100), st.integers(0, 7))
def test_any_flipped_bit_in_a_chunk_is_noticed(shard, place, bit):
    stored = bytearray(write(shard, [bytes(500)] * 2, "group_size:1,uncompressed"))
    stored[place] ^= 1 << bit
    shard.write_bytes(stored)
    with pytest.raises(LbmError, match="shard"):
        list(ArrayRecordFile(shard, len(stored)))


def test_a_transposed_file_is_refused_with_the_remedy(shard):
    with pytest.raises(LbmError, match="without that ArrayRecord option"):
        list(ArrayRecordFile(shard, len(write(shard, [b"one"], "group_size:1,transpose"))))


def test_a_dataset_reads_as_its_tfrecord_does(tmp_path):
    path, written = toys.write_source(tmp_path, toys.ROVER), toys.random_episodes(toys.ROVER)
    toys.to_array_record(tmp_path / "rover data", "group_size:2")
    np.testing.assert_array_equal(open_dataset(tmp_path / "rover data")[3]["action"], written[3]["action"])
    found = toys.images(open_source(path), range(sum(toys.LENGTHS)))
    np.testing.assert_array_equal(found["rear"], np.concatenate([episode["rear"] for episode in written]))
