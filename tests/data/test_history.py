import numpy as np
import pytest

from lbm_jax.data.fitting import fit_codec
from lbm_jax.data.loader import Batches
from lbm_jax.data.mixture import open_mixture
from lbm_jax.data.mixture_spec import load_mixture
from lbm_jax.data.sources.spec import SourceSpec
from lbm_jax.io.schema import load_yaml
from lbm_jax.robot.codec import CodecSettings, resize
from lbm_jax.robot.embodiment import load_embodiment
from lbm_jax.training.config import load_config
from tests.support import toys

SETTINGS = CodecSettings(horizon=8, image_size=16, history=2)


def test_earlier_frames_lie_at_the_robots_spacing_within_their_episode(toy_mixture):
    mixture = open_mixture(str(toy_mixture))
    codec, starts = fit_codec(mixture, SETTINGS), np.cumsum([0, *toys.LENGTHS])
    batch = Batches(mixture, codec, size=32, seed=0).training(0)
    body, images = batch.observation
    assert body.frame_mask.all(axis=1).any()
    for row, (source, frame) in enumerate(zip(batch.source, batch.frame, strict=True)):
        robot, spacing = [(toys.ARM, 1), (toys.ROVER, 3)][source]  # A tenth of a second, and at least a step.
        stored, states = (
            np.concatenate([e[key] for e in toys.random_episodes(robot)]) for key in ("front", "observation/state")
        )
        for age, earlier in enumerate(frame - spacing * np.arange(3)):
            exists = earlier >= starts[starts <= frame].max()
            assert body.frame_mask[row, age] == (images.place[row, age, 0] >= 0) == exists
            if exists:
                np.testing.assert_array_equal(
                    images.pixels[0, images.place[row, age, 0]], resize(stored[earlier], SETTINGS)
                )
                alone = codec.encode_state(robot["name"], states[None, None, earlier])
                np.testing.assert_array_equal(body.state[row, age], alone.state[0, 0])


def test_a_history_of_states_alone_loads_no_earlier_image(toy_mixture):
    mixture = open_mixture(str(toy_mixture))
    settings = SETTINGS, SETTINGS.model_copy(update={"history_images": False})
    full, lean = (Batches(mixture, fit_codec(mixture, each), size=32, seed=0).training(0) for each in settings)
    np.testing.assert_equal(lean.observation.body, full.observation.body)
    images = lean.observation.images
    assert 3 * images.pixels.size == full.observation.images.pixels.size
    assert (images.place[:, 1:] < 0).all()
    now = full.observation.images.pixels[0, full.observation.images.place[:, 0, 0]]
    np.testing.assert_array_equal(images.pixels[0, images.place[:, 0, 0]], now)


def test_training_sometimes_drops_the_history_and_validation_never(toy_mixture):
    mixture = open_mixture(str(toy_mixture))
    kept, dropping = (
        Batches(mixture, fit_codec(mixture, SETTINGS), size=256, seed=0, history_dropout=share) for share in (0, 0.25)
    )
    counts = [each.training(0).observation.body.frame_mask[:, 1].sum() for each in (kept, dropping)]
    assert counts[1] / counts[0] == pytest.approx(0.75, abs=0.08)
    np.testing.assert_equal(dropping.held_out(1, 0), kept.held_out(1, 0))


@pytest.fixture(scope="module")
def pretraining_mix(tmp_path_factory):
    """lbm_pretrain's weights, cameras and rates, on made-up episodes of six seconds."""
    folder, entries = tmp_path_factory.mktemp("mix"), []
    for entry, node in load_mixture("lbm_pretrain").entries:
        spec = load_yaml(node.path, SourceSpec)
        rate = load_embodiment(spec.embodiment).rate_hz
        robot = toys.ARM | {"name": node.path.stem, "rate_hz": rate, "cameras": list(spec.cameras)}
        path = toys.write_source(folder, robot, toys.random_episodes(robot, [round(6 * rate)]))
        entries.append({"source": path.name, "weight": entry.weight})
    return open_mixture(str(toys.write_yaml(folder / "mixture.yaml", {"sources": entries})))


@pytest.mark.parametrize("devices", [1, 8, 80])
def test_most_encoded_images_are_real_and_none_is_lost(pretraining_mix, devices):
    config = load_config("lbm_450m")
    codec = fit_codec(pretraining_mix, config.model.codec_settings.model_copy(update={"image_size": 2}))
    cameras = np.array([len(source.spec.cameras) for source in pretraining_mix.sources])
    assert (cameras.min(), cameras.max()) == (1, 6)
    batches = Batches(
        pretraining_mix, codec, size=32 * devices, seed=0, shards=devices, history_dropout=config.flow.history_dropout
    )
    shares = []
    for batch in map(batches.training, range(max(1, 32 // devices))):
        body, images = batch.observation
        np.testing.assert_array_equal((images.place >= 0).sum(axis=2), cameras[batch.source, None] * body.frame_mask)
        shares.append(
            sum(len(np.unique(each[each >= 0])) for each in images.place.reshape(devices, -1)) / images.camera.size
        )
        assert shares[-1] == (images.place >= 0).sum() / images.camera.size  # No two share a place.
    print(f"Real images: {np.mean(shares):.3f}")
    assert np.mean(shares) >= 0.85
