import time

import pytest

from lbm_jax.io import buckets, locks
from lbm_jax.io.storage import location


@pytest.fixture
def path(bucket, monkeypatch, request):
    monkeypatch.setattr(locks, "RENEWAL_SECONDS", 0.1)
    monkeypatch.setattr(locks, "EXPIRY_SECONDS", 2)
    return location(f"s3://robots/{request.node.name}")


def test_a_living_holder_keeps_it_and_then_hands_it_back(path):
    with locks.leased(path) as is_ours:
        with pytest.raises(locks.Held), locks.leased(path):
            pass
        assert is_ours()
    assert buckets.read_versioned(path) is None


def test_a_dead_holder_loses_it_after_the_expiry(path, bucket):
    bucket.put(path.key, b"dead")
    began = time.monotonic()
    with locks.leased(path) as is_ours:
        assert is_ours()
        assert time.monotonic() >= began + locks.EXPIRY_SECONDS


def test_a_holder_that_was_replaced_knows_and_leaves_the_new_one_alone(path, bucket):
    with locks.leased(path) as is_ours:
        bucket.put(path.key, b"successor")
        time.sleep(3 * locks.RENEWAL_SECONDS)
        assert not is_ours()
    assert buckets.read_versioned(path)[0] == b"successor"


def test_only_one_of_two_writes_to_a_version_wins(path):
    for version in (lambda: None, lambda: buckets.read_versioned(path)[1]):
        seen, first = version(), repr(version).encode()
        buckets.replace(path, first, seen)
        buckets.replace(path, b"second", seen)
        assert buckets.read_versioned(path)[0] == first
