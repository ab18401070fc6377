import numpy as np
import pytest

from lbm_jax.data import fitting
from lbm_jax.data.fitting import extend_codec, fit_codec
from lbm_jax.data.loader import Batches
from lbm_jax.data.mixture import open_mixture
from lbm_jax.robot.codec import CodecSettings
from lbm_jax.tools.audit.faults import Survey
from tests.support import toys

JOINTS = {"name": "joints", "kind": "joints", "size": 2, "units": "rad"}
SETTINGS = CodecSettings(horizon=8, image_size=4)


def robot(relative):
    action = JOINTS | {"relative_to": "joints"} if relative else JOINTS
    return {"name": "bot", "rate_hz": 10, "cameras": [], "state": [JOINTS], "action": [action]}


def swaying(reach=0.0):
    """Ten episodes of 200 frames. In one of them, the first joint reaches out and comes back."""
    episodes = toys.random_episodes(robot(False), [200] * 10)
    for number, episode in enumerate(episodes):
        angles = 0.3 * np.sin(number + np.arange(201)[:, None] / [9, 13])
        angles[50:71, 0] += (number == 3) * (reach - angles[60, 0]) * np.hanning(21) * bool(reach)
        episode["observation/state"] = angles[:-1].astype(np.float32)
        episode["action"] = angles[1:].astype(np.float32)
    return episodes


def mixture_of(folder, episodes, relative, **keys):
    folder.mkdir()
    source = toys.write_source(folder, robot(relative), episodes, held_out=0, **keys)
    return open_mixture(str(toys.write_yaml(folder / "mixture.yaml", {"sources": [{"source": source.name}]})))


def check_every_move_survives(codec, mixture):
    state, actions, _ = mixture.sources[0].chunks(np.arange(2000), 8)
    encoded = codec.encode_actions("bot", actions, state)
    np.testing.assert_allclose(codec.decode_actions("bot", encoded, state), actions, rtol=1e-4, atol=1e-4)
    assert np.abs(encoded).max() <= 5
    return encoded


@pytest.mark.parametrize("relative", [False, True])
def test_a_rare_reach_survives_and_the_usual_moves_keep_their_scale(tmp_path, relative):
    mixture = mixture_of(tmp_path / "data", swaying(1.7), relative)
    encoded = check_every_move_survives(fit_codec(mixture, SETTINGS), mixture)
    assert np.percentile(np.abs(encoded[:, :, 0]), 90) > 0.7


@pytest.mark.parametrize("reach", [1.7, 40])
def test_a_known_robot_may_go_further_than_in_pretraining(tmp_path, reach):
    first = mixture_of(tmp_path / "first", swaying(), False)
    second = mixture_of(tmp_path / "second", swaying(reach), False)
    trained = fit_codec(first, SETTINGS)
    codec = extend_codec(SETTINGS, trained, second)
    check_every_move_survives(codec, second)
    before, after = (check_every_move_survives(each, first) for each in (trained, codec))
    kept = slice(None) if reach < 2 else slice(1, None)  # Only a column that goes vastly further is rescaled.
    np.testing.assert_array_equal(after[..., kept], before[..., kept])
    states = [codec.encode_state("bot", np.array([[[share * reach, 0]]])).state[0, 0, 0] for share in (0.9, 1)]
    assert states[0] < states[1] <= 5


def test_a_large_source_is_searched_with_fewer_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr(fitting, "SAMPLE_FRAMES", 50)
    monkeypatch.setattr(fitting, "EXTREME_FRAMES", 50)
    mixture = mixture_of(tmp_path / "data", swaying(1.7), False)
    check_every_move_survives(fit_codec(mixture, SETTINGS), mixture)


def test_a_stray_prediction_stays_near_the_recorded_moves(tmp_path):
    codec = fit_codec(mixture_of(tmp_path / "data", swaying(1.7), False), SETTINGS)
    highest, lowest = (codec.decode_actions("bot", np.full((1, 8, 2), each), np.zeros((1, 2))) for each in (1e4, -1e4))
    np.testing.assert_allclose([highest.max((0, 1)), lowest.min((0, 1))], [[2.13, 0.45], [-0.45, -0.45]], atol=0.03)


@pytest.mark.parametrize(("part", "key"), [("state", "observation/state"), ("action", "action")])
def test_a_wild_reading_is_reported_and_harms_nothing(tmp_path, capsys, part, key):
    episodes = swaying()
    episodes[4][key][17] = episodes[4][key][16]
    clean = mixture_of(tmp_path / "clean", episodes, True)
    episodes[4][key][17] = 9999
    wild = mixture_of(tmp_path / "wild", episodes, True)
    assert f"{part}.joints[0] is 9999 at frame 17 of episode 4. Such wild values (2 in all)" in capsys.readouterr().err
    findings = [[each for each in Survey(mix.sources[0]).findings() if each.episodes] for mix in (clean, wild)]
    assert [[(each.kind, each.episodes) for each in found] for found in findings] == [[], [("wild_values", (4,))]]

    settings = SETTINGS.model_copy(update={"history": 1})
    codecs = [fit_codec(mixture, settings) for mixture in (clean, wild)]
    np.testing.assert_equal(*(codec.statistics_arrays() for codec in codecs))
    batches = [
        Batches(mix, codec, size=4096, seed=0).training(0) for mix, codec in zip((clean, wild), codecs, strict=True)
    ]
    assert 817 in batches[0].frame
    np.testing.assert_equal(*batches)


def test_wild_values_may_be_kept_or_left_out(tmp_path):
    episodes = swaying()
    episodes[4]["action"][17, 1] = 9999
    kept = mixture_of(tmp_path / "kept", episodes, False, keep_wild_values=True).sources[0]
    assert kept.chunks(np.array([817]), 1).actions[0, 0, 1] == 9999
    assert not mixture_of(tmp_path / "excluded", episodes, False, exclude=[4]).sources[0].repairs
