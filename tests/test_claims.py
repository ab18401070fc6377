import importlib
import json
import sys
import threading
import types
from pathlib import Path

import numpy as np
import pytest
from scipy.spatial.distance import pdist

from lbm_jax.sim.demonstration import checked_task, demonstrate, perform, world_of
from lbm_jax.sim.episode import Episode
from lbm_jax.sim.script import Script

ROOT = Path(__file__).resolve().parents[1]
RESULTS = ROOT / "benchmarks/results"
CLAIMS = json.loads((RESULTS / "claims.json").read_text())
ONE_SEED = {  # With the page that gives each.
    "small_success": "large-models.md",
    "lbm_450m_success": "large-models.md",
    "vla_success": "vla.md",
    "long_task_success": "long-task.md",
}
MEASURED = [*(key for key in CLAIMS if not key.startswith("pusht_") and key not in ONE_SEED), "heads"]
COUNTING = "import pathlib, sys; open(sys.argv[1], 'a').write('x'); sys.exit(pathlib.Path('broken').exists())"


@pytest.fixture
def claims(monkeypatch):
    """Its scripts import each other by their bare names."""
    monkeypatch.syspath_prepend(ROOT / "benchmarks/claims")
    names = "lab", "protocol", "report", "pusht", *MEASURED, *ONE_SEED
    modules = {name: importlib.import_module(name) for name in names}
    monkeypatch.setattr(modules["lab"], "_stopping", threading.Event())
    return types.SimpleNamespace(**modules)


@pytest.mark.parametrize("key", MEASURED)
def test_a_claim_follows_from_its_rollouts_and_the_page_gives_it(claims, key):
    stored = json.loads((RESULTS / f"{key}.json").read_text())
    found = claims.report.summarise(stored["sides"], getattr(claims, key).figure)["figure"]
    assert found["value"] == stored["figure"]["value"]
    assert key == "heads" or found["value"] == CLAIMS[key]
    np.testing.assert_allclose(found["interval"], stored["figure"]["interval"], rtol=0.1)
    for side in stored["sides"].values():
        assert len(side["outcomes"]) == 3
        assert sum(len(each) for seed in side["outcomes"] for each in seed.values()) >= 200
    assert len({len(side["tuning"]) for side in stored["sides"].values()}) == 1
    row = next(line for line in (ROOT / "docs/claims.md").read_text().splitlines() if f"| `{key}` |" in line)
    values = ", ".join(map("{:.3f}".format, np.ravel(found["value"])))
    intervals = ", ".join(f"{low:.3f} to {high:.3f}" for low, high in np.reshape(stored["figure"]["interval"], (-1, 2)))
    assert f"| {values} | {intervals} |" in row
    assert f"| {stored['core_minutes']} |" in row


@pytest.mark.parametrize("key", ONE_SEED)
def test_a_claim_of_one_seed_follows_from_its_rollouts_and_the_page_gives_them(claims, key):
    sides = json.loads((RESULTS / f"{key}.json").read_text())["sides"]
    assert claims.report.summarise(sides, getattr(claims, key).figure)["figure"]["value"] == CLAIMS[key]
    for side in sides.values():
        cells = " | ".join(f"{each.count('1')}/{len(each)}" for each in side["outcomes"][0].values())
        assert f"| {cells} |" in (ROOT / "docs" / ONE_SEED[key]).read_text()


def test_the_claims_on_push_t_follow_from_its_rollouts_and_the_page_gives_them(claims):
    sides = json.loads((RESULTS / "pusht.json").read_text())["sides"]
    assert claims.pusht.figures(sides).items() <= CLAIMS.items()
    for side in sides.values():
        assert len(side["outcomes"]) == 500
        assert (
            f"| {side['score']:.3f} | {side['outcomes'].count('1') / 500:.1%} ("
            in (ROOT / "docs/figures.md").read_text()
        )


@pytest.mark.parametrize("name", ["Opening", "FirstTrip", "SecondTrip", "AfterAMiss", "AfterAKnock", "AfterATrip"])
def test_an_excerpt_of_the_long_job_is_short_and_its_expert_succeeds(name):
    excerpt = f"{ROOT}/benchmarks/claims/excerpts.py:{name}"
    task, rng = checked_task(excerpt, "atlas"), np.random.default_rng(1)
    episode = Episode(world_of("atlas", excerpt), task, 0, rng)
    assert 30 < len(list(perform(episode, Script(episode.world, episode.start, rng)))) < 450
    assert episode.progress.done


@pytest.mark.parametrize("attempt", range(3))
def test_the_three_reaches_show_one_scene_and_end_above_different_cubes(attempt):
    tasks = [f"{ROOT}/benchmarks/claims/reaches.py:{name}" for name in ("Red", "Green", "Blue")]
    shown = [demonstrate("solo", task, 1, (), attempt) for task in tasks]
    assert all(each.succeeded for each in shown)
    assert len({(each.steps["observation/side"][0], each.steps["observation/wrist"][0]) for each in shown}) == 1
    assert pdist([each.steps["action"][-1, :2] for each in shown]).min() > 0.1


def test_a_job_runs_once_and_a_failed_one_again(claims, tmp_path, capsys):
    def run(name):
        return claims.lab.Lab(tmp_path).run(name, sys.executable, "-c", COUNTING, f"{name}.count")

    claims.lab.at_once(run, ["a", "a", "b", "a"])
    (tmp_path / "broken").touch()
    with pytest.raises(SystemExit):
        run("c")
    assert "c.log" in capsys.readouterr().err
    (tmp_path / "broken").unlink()
    claims.lab.at_once(run, "abc")
    assert [(tmp_path / f"{name}.count").read_text() for name in "abc"] == ["x", "x", "xx"]
    with pytest.raises(SystemExit, match="another command"):
        claims.lab.Lab(tmp_path).run("a", sys.executable, "-c", "")


def test_the_candidate_is_chosen_on_scenes_that_no_figure_uses(claims):
    played = []

    def test(run, stage, scenes):
        played.append((stage, scenes, *run))
        return {"task": "1" if (run[0] == "b") == (stage == "tuning") else "0"}

    side = claims.protocol.Side(
        [{"x": "a"}, {"x": "b"}], lambda candidate, seed: (candidate["x"], seed), test
    ).measure()
    assert (side["chosen"], side["outcomes"]) == ({"x": "b"}, [{"task": "0"}] * 3)
    finals = [("final", 2000 + seed, "b", seed) for seed in range(3)]
    assert sorted(played) == [*finals, ("tuning", 1000, "a", 0), ("tuning", 1000, "b", 0)]


def test_an_interval_widens_with_the_seeds_spread_and_pairs_the_scenes(claims):
    def interval(figure, **sides):
        sides = {name: {"outcomes": [{"task": each} for each in seeds]} for name, seeds in sides.items()}
        return claims.report.summarise(sides, figure)["figure"]["interval"]

    alike, apart = ["10" * 50] * 3, ["1" * ones + "0" * (100 - ones) for ones in (10, 50, 90)]
    np.testing.assert_allclose(interval(lambda rates: rates["a"]["task"], a=alike), [0.443, 0.557], atol=0.01)
    assert np.ptp(interval(lambda rates: rates["a"]["task"], a=apart)) > 0.5
    assert interval(lambda rates: rates["a"]["task"] - rates["b"]["task"], a=apart, b=apart) == [0, 0]
