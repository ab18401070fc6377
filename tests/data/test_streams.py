"""The order of training samples, and reading it from a bucket a block at a time."""

import collections
import contextlib
import tempfile

import numpy as np
import pytest

from lbm_jax import LbmError
from lbm_jax.data import loader
from lbm_jax.data.fitting import fit_codec
from lbm_jax.data.loader import Batches
from lbm_jax.data.mixture import draw_sources, open_mixture
from lbm_jax.data.sources.access import Access
from lbm_jax.data.streams import WINDOW, Streams
from lbm_jax.io import atomic, buckets
from lbm_jax.io.storage import location
from lbm_jax.robot.codec import CodecSettings
from tests.support import toys

SETTINGS = CodecSettings(horizon=4, image_size=16, history=1)
BLOCK = 8


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("streams")
    toys.write_source(folder, toys.ARM, toys.random_episodes(toys.ARM, [64] * 16), held_out=0)
    toys.write_source(folder, toys.ROVER, held_out=0, early_frames={"count": 2, "share": 0.4})
    return folder


def mixture_of(folder, arm, rover, access=None):
    entries = [{"source": "arm.yaml", "weight": arm}, {"source": "rover.yaml", "weight": rover}]
    return open_mixture(str(toys.write_yaml(folder / "mixture.yaml", {"sources": entries})), access)


def drawn(mixture, size, steps, seed=0):
    """Yields (step, place, draw)."""
    streams, rng = Streams(mixture, size, seed, BLOCK), np.random.default_rng(0)
    for step in range(steps):
        for place, source in enumerate(draw_sources(mixture.probabilities(step), mixture.cameras, size, rng.random())):
            yield step, place, streams.draw(step, int(source), place)


def frames(mixture, draws, source):
    selection = mixture.sources[source].selection
    quantiles = np.array([draw.quantile for _, _, draw in draws if draw.block.source == source])
    return selection.frames("training", selection.positions_at(quantiles))


def test_every_frame_comes_about_once_an_epoch_and_a_batch_has_no_neighbours(folder):
    mixture = mixture_of(folder, 1, 0)
    draws = list(drawn(mixture, 4, 256 * 8))
    counts = np.bincount(frames(mixture, draws, 0))
    assert (len(counts), counts.mean()) == (1024, 8)
    assert counts.std() < 0.6  # Independent draws give 2.8.
    first = [draw.block for step, _, draw in draws if step < WINDOW]
    assert len(set(first)) == len(first)
    assert frames(mixture, drawn(mixture, 4, 8, seed=1), 0).tolist() != frames(mixture, draws[:32], 0).tolist()


@pytest.mark.parametrize("weight", [0.04, 0.6])
def test_a_source_that_shares_a_place_keeps_its_distribution_and_uses_its_blocks(folder, weight):
    mixture = mixture_of(folder, 1 - weight, weight)
    draws = list(drawn(mixture, 4, 20_000))
    independent = mixture.sources[1].draw("training", 400_000, np.random.default_rng(0))
    ours = frames(mixture, draws, 1)
    assert len(ours) / len(draws) == pytest.approx(weight, rel=0.05)
    np.testing.assert_allclose(np.bincount(ours) / len(ours), np.bincount(independent) / len(independent), atol=0.015)
    assert all(step < draw.expires for step, _, draw in draws)
    stays = collections.Counter((place, draw.block, draw.expires) for _, place, draw in draws)
    assert np.mean(list(stays.values())) == pytest.approx(BLOCK, rel=0.05)


def test_a_block_has_every_frame_that_is_drawn_from_it(folder):
    mixture = mixture_of(folder, 1, 1)
    streams, draws = Streams(mixture, 3, 0, BLOCK), list(drawn(mixture, 3, 200))
    assert all(frames(mixture, [each], each[2].block.source) in streams.frames_of(each[2].block) for each in draws)


def test_merged_reads_cover_every_range_and_add_at_most_half():
    rng, paths = np.random.default_rng(0), [location(f"s3://robots/{name}") for name in "ab"]
    for _ in range(300):
        ranges = [(paths[rng.integers(2)], int(rng.integers(300)), int(rng.integers(1, 30))) for _ in range(12)]
        merged = buckets.merge_ranges(ranges)
        wanted, read = (
            [(p, at) for p, start, n in each for at in range(start, start + n)] for each in (ranges, merged)
        )
        assert set(wanted) <= set(read)
        assert len(set(read)) == len(read) <= 1.5 * len(set(wanted))


@pytest.fixture
def remote(folder, bucket, tmp_path, monkeypatch):
    bucket.upload(folder / "arm data", "streams/arm")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    mixture = mixture_of(folder, 3, 1, Access(datasets={"arm": location("s3://robots/streams/arm")}))
    return lambda **options: batches_of(mixture, **options)


def batches_of(mixture, **options):
    return Batches(mixture, fit_codec(mixture, SETTINGS), size=4, seed=0, block_frames=BLOCK, **options)


@pytest.mark.parametrize("own", [[0], [0, 1]])
def test_a_host_reads_its_own_blocks_whole_and_keeps_only_its_window(
    folder, remote, bucket, tmp_path, monkeypatch, own
):
    monkeypatch.setattr(loader, "_STEPS_FETCHED_AHEAD", 8)
    local, batches = batches_of(mixture_of(folder, 3, 1), shards=2, own=own), remote(shards=2, own=own)
    bucket.degrade()
    images = kept = 0
    for step, batch in enumerate(batches.stream(30, 180, 0), 30):
        np.testing.assert_equal(batch, local.training(step))
        images += (batch.observation.images.place[batch.source == 0] >= 0).sum()
        kept = max(kept, len(list(tmp_path.glob(".lbm-blocks*/*.lock"))))
    assert images / bucket.degrade()["requests"] > BLOCK / 2
    assert WINDOW <= kept <= 1.5 * WINDOW * (len(own) + 1)
    assert not list(tmp_path.glob(".lbm-*"))


def test_a_later_epoch_comes_from_the_disk(remote, bucket):
    batches = remote()
    with contextlib.closing(batches.stream(0, 2000, 0, kept_bytes=1e9)) as stream:
        counts = [bucket.degrade()["requests"] for step, _ in zip(range(801), stream, strict=False) if step % 400 == 0]
    assert counts[1] > 50
    assert counts[2] < counts[1] / 8


def test_a_missing_shard_is_named(remote, bucket):
    batches = remote()
    bucket.delete("streams/arm/toy-train.tfrecord-00001")
    with pytest.raises(LbmError, match="tfrecord-00001 is missing"):
        list(batches.stream(0, 300, 0))


def test_what_a_killed_job_left_is_removed_and_what_a_living_one_has_is_not(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    left, foreign = tmp_path / ".lbm-blocks.0123abcd.partial", tmp_path / ".other.0123abcd.partial"
    left.mkdir()
    foreign.mkdir()
    with atomic.temporary_folder("blocks") as living, atomic.temporary_folder("blocks"):
        assert (left.exists(), foreign.exists(), living.exists()) == (False, True, True)
