import numpy as np
import pytest

from lbm_jax import LbmError
from lbm_jax.data.fitting import fit_codec
from lbm_jax.data.loader import Batches
from lbm_jax.data.mixture import open_mixture
from lbm_jax.robot.codec import CodecSettings
from tests.support import toys

SETTINGS = CodecSettings(horizon=8, image_size=16)


def open_batches(path, **options):
    mixture = open_mixture(str(path))
    return Batches(mixture, fit_codec(mixture, SETTINGS), **{"size": 8, "seed": 0} | options)


def samples(batch):
    """Each sample with its own images, in the order of the draw."""
    images, per_shard = batch.observation.images, len(batch.draw) // len(batch.observation.images.pixels)
    result = []
    for row in np.argsort(batch.draw):
        shard, places = row // per_shard, images.place[row][images.place[row] >= 0]
        assert (images.owner[shard, places] == row % per_shard).all()
        own = batch.source, batch.frame, batch.instruction, batch.actions, *batch.observation.body
        result.append([*(array[row] for array in own), images.pixels[shard, places], images.camera[shard, places]])
    return result


def test_a_batch_depends_on_seed_and_step_and_not_on_the_devices(toy_mixture):
    batch = open_batches(toy_mixture).training(5)
    np.testing.assert_equal(samples(open_batches(toy_mixture, shards=4).training(5)), samples(batch))
    for other in (open_batches(toy_mixture).training(6), open_batches(toy_mixture, seed=1).training(5)):
        assert (other.frame != batch.frame).any()


def test_a_sample_has_the_images_and_words_of_its_frame(toy_mixture):
    batches = open_batches(toy_mixture, shards=2)
    codec = fit_codec(open_mixture(str(toy_mixture)), SETTINGS)
    for source, frame, instruction, *_, pixels, _ in samples(batches.training(0)):
        robot = (toys.ARM, toys.ROVER)[source]
        stored = {
            key: np.concatenate([e[key] for e in toys.random_episodes(robot)]) for key in ("words", *robot["cameras"])
        }
        assert batches.instructions[instruction] == stored.pop("words")[frame].strip()
        images = {camera: column[frame] for camera, column in stored.items()}
        expected = codec.encode_images([images], capacity=len(images), cameras=2)
        np.testing.assert_array_equal(pixels, expected.pixels[0])


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stream_gives_the_same_batches_with_any_workers(toy_mixture, workers):
    batches = open_batches(toy_mixture)
    np.testing.assert_equal(list(batches.stream(3, 8, workers)), list(map(batches.training, range(3, 8))))


def test_a_stream_reuses_the_memory_of_batches_that_are_gone_and_of_no_other(toy_mixture):
    batches, kept, addresses = open_batches(toy_mixture), {}, set()
    for step, batch in enumerate(batches.stream(0, 60, 0)):
        pixels = batch.observation.images.pixels
        addresses.add(pixels.ctypes.data)
        np.testing.assert_array_equal(pixels, batches.training(step).observation.images.pixels)
        if step % 20 == 0:
            kept[step] = pixels[0, 1]
    assert len(addresses) < 20
    np.testing.assert_equal(kept, {step: batches.training(step).observation.images.pixels[0, 1] for step in kept})


def test_a_stream_passes_on_the_short_error(tmp_path):
    batches = open_batches(toys.write_mixture(tmp_path))
    for shard in tmp_path.glob("arm data/*.tfrecord-*"):
        shard.write_bytes(b"")
    with pytest.raises(LbmError, match=r"^The shard .* Download or record it again\.$"):
        next(batches.stream(0, 2, 0))


def test_weights_change_neither_the_codec_nor_the_held_out_samples(toy_mixture, tmp_path):
    without_arm = open_batches(toys.write_mixture(tmp_path, (0, 1)), seed=3)
    assert without_arm.training(0).source.all()
    np.testing.assert_equal(without_arm.held_out(0, 1), open_batches(toy_mixture).held_out(0, 1))


def test_a_weight_of_three_in_a_thousand_gets_its_share(tmp_path):
    batches = open_batches(toys.write_mixture(tmp_path, (0.997, 0.003)), size=8)
    rare = sum(batches.training(step).source.sum() for step in range(1500))
    assert rare == pytest.approx(0.003 * 8 * 1500, abs=3 * 6)  # Three standard deviations.


def test_a_schedule_changes_the_sources_and_not_the_shapes(tmp_path):
    path = toys.write_mixture(tmp_path)
    entries = [{"source": "arm.yaml", "schedule": {3: 0}}, {"source": "rover.yaml", "weight": 0, "schedule": {3: 1}}]
    before, after = map(open_batches(toys.write_yaml(path, {"sources": entries})).training, (2, 3))
    assert (set(before.source), set(after.source)) == ({0}, {1})
    assert before.observation.images.pixels.shape == after.observation.images.pixels.shape


@pytest.mark.parametrize(("exponent", "expected"), [(0, [0.25, 0.75]), (1, [0.5, 0.5])])
def test_size_exponent_scales_weights_by_frames(tmp_path, exponent, expected):
    for robot, lengths in ((toys.ARM, [9, 9]), (toys.ROVER, [6])):
        toys.write_source(tmp_path, robot, toys.random_episodes(robot, lengths), held_out=0)
    entries = [{"source": "arm.yaml"}, {"source": "rover.yaml", "weight": 3}]
    path = toys.write_yaml(tmp_path / "mixture.yaml", {"sources": entries, "size_exponent": exponent})
    np.testing.assert_allclose(open_mixture(str(path)).probabilities(0), expected)
