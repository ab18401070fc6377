import numpy as np
import pytest

from lbm_jax.data.mixture import open_mixture
from lbm_jax.data.normalisation import fit_codec
from lbm_jax.robot.codec import CodecSettings
from tests.support import toys


@pytest.mark.parametrize("clip_rare_moves", [True, False])
def test_a_move_that_only_a_small_source_makes_is_kept_or_warned_of(tmp_path, capsys, clip_rare_moves):
    common, rare = toys.random_episodes(toys.ARM, [200] * 3), toys.random_episodes(toys.ARM, [5])
    rare[0]["action"][:, 0] += 20
    entries = []
    for name, episodes in {"common": common, "rare": rare}.items():
        (tmp_path / name).mkdir()
        path = toys.write_source(tmp_path / name, toys.ARM, episodes, held_out=0)
        entries.append({"source": str(path.rename(path.with_stem(name))), "weight": 1})
    mixture = open_mixture(str(toys.write_yaml(tmp_path / "both.yaml", {"sources": entries})))
    codec = fit_codec(mixture, CodecSettings(horizon=2, image_size=4), clip_rare_moves)

    state, actions, _ = mixture.sources[1].chunks(np.arange(4), 2)
    restored = codec.decode_actions("arm", codec.encode_actions("arm", actions, state), state)
    assert np.allclose(restored[..., :3], actions[..., :3], atol=1e-3) != clip_rare_moves
    warned = [line for line in capsys.readouterr().err.splitlines() if "--config.clip_rare_moves=false" in line]
    assert ["rare.yaml" in line for line in warned] == [True] * clip_rare_moves
