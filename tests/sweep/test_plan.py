import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

from lbm_jax.data import mixture
from lbm_jax.data.mixture_spec import load_mixture
from lbm_jax.data.sources.access import Access
from lbm_jax.errors import LbmError
from lbm_jax.io import builtin
from lbm_jax.io.schema import Key
from lbm_jax.sweep.plan import Request, make_plan
from lbm_jax.sweep.space import Space
from lbm_jax.sweep.spec import Bounds
from tests.support import toys

SIM = {"base": "tiny", "objective": {"sources": "sim_atlas"}}
FIT = {"strategy": "regression", "budget": {"trials": 12}}


def plan_of(folder, access=None, **content):
    return make_plan(
        Request(str(toys.write_yaml(folder / "sweep.yaml", SIM | content)), folder, {}, access or Access())
    )


def weights_of(plan):
    return [list(plan.space.weights(each).values()) for each in plan.trials]


@hypothesis.given(
    st.lists(st.tuples(st.floats(0, 1), st.floats(0, 1)).map(sorted), min_size=3, max_size=3), st.integers(0, 99)
)
def test_bounds_are_refused_or_kept_by_every_draw_and_its_images_have_room(bounds, seed):
    tree, cameras = load_mixture("sim"), np.array([1, 6, 2])
    groups = {name: Bounds(min=low / 2, max=high) for name, (low, high) in zip(tree.sources(), bounds, strict=True)}
    arguments = Key(tree.path) / "sources", groups, tree, dict(zip(groups, (0.7, 0.3, 0), strict=True)), {}, {}
    low, high = np.array(bounds).T * [[0.5], [1]]
    if low.sum() > 1 + 1e-6 or high.sum() < 1 - 1e-6:
        with pytest.raises(LbmError, match="adds up to"):
            Space.of(*arguments)
        return
    space = Space.of(*arguments)
    shares = space.draw_shares(np.random.default_rng(seed), 30)
    np.testing.assert_allclose(shares.sum(axis=1), 1, atol=2e-6)
    assert ((low <= shares) & (shares <= high)).all()
    assert all(space.completed({name: end}) is not None for name in groups for end in space.reach(name))
    room = np.array([space.most_of((cameras >= count) * 1.0) for count in cameras])
    assert max(mixture.image_capacity(each, cameras, 32, 2) for each in shares) <= mixture.image_capacity(
        room, cameras, 32, 2
    )


def test_leaving_one_out_keeps_the_others_proportions(tmp_path):
    plan = plan_of(tmp_path, strategy="leave_one_out", weights={"sim_atlas": {"min": 0.2}, "sim_ramen": None})
    assert [each.label for each in plan.trials] == [
        "baseline",
        "least sim_atlas",
        "without sim_ramen",
        "without others",
    ]
    np.testing.assert_allclose(weights_of(plan)[1:], [[0.2, 0.4, 0.4], [0.5, 0.5, 0], [0.5, 0, 0.5]], atol=1e-6)
    assert plan.space.weights(plan.trials[2])["sim_ramen"] == 0


def test_a_grid_has_every_combination_that_is_possible(tmp_path):
    weights = {"sim_atlas": {"values": [0, 0.75]}, "sim_ramen": {"values": [0.25, 0.5]}}
    plan = plan_of(
        tmp_path, strategy="grid", weights=weights, keys={"optimizer.learning_rate": {"values": ["1e-4", 0.01]}}
    )
    np.testing.assert_allclose(weights_of(plan)[1::2], [[0, 0.75, 0.25], [0, 0.5, 0.5], [0.75, 0, 0.25]], atol=1e-6)
    assert [each.keys["optimizer.learning_rate"] for each in plan.trials[1:]] == [1e-4, 0.01] * 3


def test_a_group_keeps_the_baselines_proportions_and_a_schedule_is_averaged(tmp_path):
    entries = [
        {"mixture": "sim", "weight": 3},
        {"source": "bridge", "schedule": {10: 0}},
        {"source": "droid", "weight": 0},
    ]
    toys.write_yaml(tmp_path / "mine.yaml", {"sources": entries})
    groups = {"sim": {}, "real": {"sources": ["bridge", "droid"]}}
    trials = [{"weights": {"real": 0.4}}]
    plan = plan_of(
        tmp_path, config={"mixture": "mine.yaml", "steps": 20}, weights=groups, strategy="list", trials=trials
    )
    np.testing.assert_allclose(weights_of(plan), [[*[7 / 24] * 3, 1 / 8, 0], [0.2, 0.2, 0.2, 0.4, 0]], atol=1e-6)


def test_drawn_keys_keep_to_their_ranges_and_types(tmp_path):
    keys = {"optimizer.learning_rate": {"min": "1e-5", "max": "1e-1", "log": True}, "flow.draws": {"min": 1, "max": 4}}
    plan = plan_of(tmp_path, strategy="regression", budget={"trials": 200}, keys=keys)
    rates, draws = np.array([list(each.keys.values()) for each in plan.trials[1:-1]]).T
    assert 3e-4 < np.median(rates) < 3e-3
    assert set(draws) == {1, 2, 3, 4}
    assert all(each.shares == pytest.approx({"others": 1}) for each in plan.trials[:-1])


def test_a_dropped_source_takes_its_group_along(tmp_path):
    plan = make_plan(Request("lbm_pretrain", tmp_path, {}, Access(drop=frozenset({"tri_sim", "viola"}))))
    assert list(plan.space.groups) == ["atlas", "atlas_mts", "ramen", "droid", "others"]
    assert len(plan.space.sources) == 14


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (FIT | {"weights": {"sim_atlass": {}}}, r"line \d+: weights.sim_atlass: .* Did you mean 'sim_atlas'"),
        (FIT | {"weights": {"sim_atlas": {"min": 0.7}, "sim_ramen": {"min": 0.4}}}, "'min' adds up to 1.1"),
        (FIT | {"weights": {"sim_atlas": {"max": 0.3}, "others": {"max": 0.4}}}, "'max' adds up to 0.7"),
        (FIT | {"weights": {"sim_atlas": {"min": 0.5, "max": 0.2}}}, "weights.sim_atlas.min: 0.5 is more than"),
        (FIT | {"weights": {"sim_atlas": {"min": 1}}}, "allow only one mixture"),
        (FIT | {"weights": {"sim_atlas": [0, 1]}}, "write the bounds as"),
        (FIT | {"weights": {"sim_atlas": {}, "two": {"sources": ["sim_atlas"]}}}, "is in 'sim_atlas' too"),
        (FIT | {"objective": {"sources": ["bridge"]}}, "objective.sources: the mixture has no 'bridge'"),
        (FIT | {"objective": {"measure": "success"}}, "either the target 'sources'"),
        (
            FIT | {"objective": {"finetune": {"robot": "sim_solo", "config": {"model.depth": 1}}}},
            "the model is that of",
        ),
        (FIT | {"budget": {"trials": 5}}, "budget.trials: this fit needs at least 6"),
        (FIT | {"budget": {"trials": 10**6}}, "budget.trials: .* 1000"),
        (
            FIT | {"config": {"optimizer": {"learning_rat": 1}}},
            r"line \d+: config.optimizer.learning_rat: .* 'learning_rate'",
        ),
        (FIT | {"config": {"steps": 0}}, "the mixture makes no difference"),
        (FIT | {"keys": {"seed": {"values": [1, 2]}}}, "cannot vary 'seed'"),
        (FIT | {"keys": {"model.width": {"values": [128, 130]}}}, "keys.model.width: .* multiple of heads"),
        (FIT | {"keys": {"learning_rate": {"min": 1, "max": 2}}}, "Did you mean 'optimizer.learning_rate'"),
        (FIT | {"keys": {"model.width": {"min": 64, "max": 256}}}, "keys: .* multiple of heads"),
        (FIT | {"keys": {"steps": {"values": [1, 2]}}, "confirmation": {"config": {"steps": 9}}}, "sets 'steps' too"),
        (FIT | {"confirmation": {"seeds": 1}}, "confirmation.seeds: one seed"),
        (FIT | {"slurm": {"partition": "a\nrm x"}}, "slurm.partition"),
        (
            FIT | {"record": {"a": {"embodiment": "sola", "task": "pick_place", "episodes": 2}}},
            "record.a.embodiment: .* 'solo'",
        ),
        (FIT | {"record": {"../a": {"embodiment": "solo", "task": "pick_place", "episodes": 2}}}, "record.../a"),
        ({"strategy": "bayesian"}, "budget.trials: .* needs their number"),
        ({"strategy": "grid"}, "no trial but the baseline"),
        (
            {"strategy": "list", "trials": [{"weights": {"sim_atlas": 0.8, "sim_ramen": 0.8}}]},
            "trials.0.weights: .* cannot add up",
        ),
    ],
)
def test_mistakes_are_refused_by_their_key(tmp_path, content, message):
    with pytest.raises(LbmError, match=f"sweep.yaml.*{message}"):
        plan_of(tmp_path, **content)


@pytest.mark.parametrize("name", builtin.names("sweep"))
def test_a_dry_run_of_a_built_in_sweep_needs_no_data_and_writes_nothing(sweep, tmp_path, name):
    cost = sweep(name, "--dry-run", "--target=h100-8")
    assert len(cost["planned"]) == cost["trials"] + 2
    assert cost["hours"] > max(cost["flops"] / (0.4 * 8 * 989e12), 2e-3 * cost["steps"] + 10 * cost["runs"]) / 3600
    assert cost["flops"] > 6e5 * cost["samples"]
    assert not list(tmp_path.iterdir())
