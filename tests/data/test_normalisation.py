import numpy as np
import pytest

from lbm_jax.data.mixture import open_mixture
from lbm_jax.data.normalisation import extend_codec, fit_codec
from lbm_jax.robot.codec import CodecSettings
from tests.support import toys


@pytest.mark.parametrize("is_fine_tune", [False, True])
@pytest.mark.parametrize("clip_rare_moves", [True, False])
def test_a_move_that_only_a_small_source_makes_is_kept_or_warned_of(tmp_path, capsys, clip_rare_moves, is_fine_tune):
    common, rare = toys.random_episodes(toys.ARM, [200] * 3), toys.random_episodes(toys.ARM, [5])
    rare[0]["action"][:, 0] += 20
    entries = []
    for name, episodes in {"common": common, "rare": rare}.items():
        (tmp_path / name).mkdir()
        path = toys.write_source(tmp_path / name, toys.ARM, episodes, held_out=0)
        entries.append({"source": str(path.rename(path.with_stem(name))), "weight": 1})
    both, first, second = (
        open_mixture(str(toys.write_yaml(tmp_path / f"{number}.yaml", {"sources": sources})))
        for number, sources in enumerate((entries, entries[:1], entries[1:]))
    )
    settings = CodecSettings(horizon=2, image_size=4)
    if is_fine_tune:
        trained = fit_codec(first, settings)
        codec = extend_codec(settings, trained, second, clip_rare_moves)
        before, after = (each.statistics["arm"].action for each in (trained, codec))
        np.testing.assert_equal(after.centre, before.centre)
        assert (after.half_range == before.half_range).mean() > 0.5
    else:
        codec = fit_codec(both, settings, clip_rare_moves)

    state, actions, _ = second.sources[0].chunks(np.arange(4), 2)
    restored = codec.decode_actions("arm", codec.encode_actions("arm", actions, state), state)
    assert np.allclose(restored[..., :3], actions[..., :3], atol=1e-3) != clip_rare_moves
    warned = [line for line in capsys.readouterr().err.splitlines() if "--config.clip_rare_moves=false" in line]
    assert ["rare.yaml" in line for line in warned] == [True] * clip_rare_moves
