"""`optimizer.base_width`, which lets one learning rate serve every width."""

import pytest

from benchmarks import atlas_work
from lbm_jax.training.config import load_config
from lbm_jax.training.parameter_rules import ParameterRules


def factors(name, overrides=None):
    config = load_config(name, overrides)
    skeleton = atlas_work.skeleton(config)
    rules = ParameterRules.of(skeleton, config)
    return {path: rules.learning_rate_factor(path) for path in skeleton.shapes}, skeleton.shapes


@pytest.mark.parametrize(("muon", "factor"), [(False, 4), (True, 2)])
def test_exactly_the_matrices_whose_input_narrows_learn_faster(muon, factor):
    keys = {"model.depth": 1, "optimizer.muon": muon}
    wide, wide_shapes = factors("lbm_450m", keys)
    narrow, shapes = factors("lbm_450m", keys | {"model.width": 256})
    narrowed = {path for path in shapes if path.endswith("/kernel") and shapes[path][-2] < wide_shapes[path][-2]}
    assert set(wide.values()) == {1, 0.1}  # The pretrained encoder's is 0.1.
    assert {path: narrow[path] / wide[path] for path in wide} == {
        path: factor if path in narrowed else 1 for path in wide
    }


def test_it_multiplies_a_users_own_factor_and_is_off_by_default():
    rules = {"optimizer.rules": [{"pattern": "dit", "learning_rate_factor": 0.5}], "model.width": 32}
    path = "dit/blocks/qkv/kernel"
    assert factors("mini", rules)[0][path] == 0.5
    assert factors("mini", rules | {"optimizer.base_width": 512})[0][path] == 2
