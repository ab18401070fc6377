import pytest
from hypothesis import given
from hypothesis import strategies as st

from lbm_jax import LbmError
from lbm_jax.data.datasets.rlds import tfrecord

PAYLOADS = st.lists(st.binary(max_size=40), min_size=1, max_size=4)


@pytest.fixture(scope="module")
def shard(tmp_path_factory):
    return tmp_path_factory.mktemp("tfrecord") / "shard"


def write(shard, payloads):
    with shard.open("wb") as file:
        for payload in payloads:
            tfrecord.write_record(file, payload)
    return bytearray(shard.read_bytes())


def read(shard):
    return [record.content for record in tfrecord.TfRecordFile(shard, shard.stat().st_size)]


def read_at_random(shard):
    file = tfrecord.TfRecordFile(shard, shard.stat().st_size)
    return [file.read(number) for number in range(len(file))]


@given(PAYLOADS)
def test_records_come_back(shard, payloads):
    write(shard, payloads)
    assert read(shard) == read_at_random(shard) == payloads


@given(PAYLOADS, st.integers(0), st.integers(0, 7))
def test_any_flipped_bit_is_noticed(shard, payloads, place, bit):
    content = write(shard, payloads)
    content[place % len(content)] ^= 1 << bit
    shard.write_bytes(content)
    for way in (read, read_at_random):
        with pytest.raises(LbmError, match="shard"):
            way(shard)


@given(PAYLOADS, st.integers(0))
def test_any_cut_in_a_record_is_noticed(shard, payloads, lost):
    shard.write_bytes(write(shard, payloads)[: -1 - lost % (len(payloads[-1]) + 15)])
    for way in (read, read_at_random):
        with pytest.raises(LbmError, match="cut short"):
            way(shard)
