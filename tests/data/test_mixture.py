import json

import pytest

from lbm_jax.cli.main import main
from tests.support import toys


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """`arm` and `again` have 34 training frames, `rover` 17, and `absent` no folder."""
    folder = tmp_path_factory.mktemp("mixtures")
    source = toys.write_source(folder, toys.ARM).read_text()
    toys.write_source(folder, toys.ROVER, toys.random_episodes(toys.ROVER, [2, 17]))
    (folder / "again.yaml").write_text(source)
    (folder / "absent.yaml").write_text(source.replace("arm data", "nowhere"))
    inner = [{"source": "arm.yaml"}, {"source": "rover.yaml", "schedule": {10: 0}}]
    toys.write_yaml(folder / "inner.yaml", {"sources": inner, "size_exponent": 1})
    return folder


def run(folder, capsys, entries, *flags):
    path = toys.write_yaml(folder / "outer.yaml", {"sources": entries})
    status = main(["data", "mixture", str(path), "--json", "--steps=40", "--batch-size=17", *map(str, flags)])
    out, err = capsys.readouterr()
    return (json.loads(out)["sources"] if status == 0 else status), err


def probabilities(sources):
    return {name: each["schedule"]["0"] for name, each in sources.items()}


NESTED = [{"mixture": "inner.yaml", "weight": 3}, {"source": "again.yaml"}]
WITH_ABSENT = [*NESTED, {"source": "absent.yaml", "weight": 4}]


def test_nesting_and_schedules_give_these_probabilities_and_epochs(folder, capsys):
    sources, _ = run(folder, capsys, NESTED)
    assert probabilities(sources) == pytest.approx({"arm": 0.5, "rover": 0.25, "again": 0.25})
    assert sources["arm"]["schedule"]["10"] == pytest.approx(0.75)
    assert (sources["rover"]["frames"], sources["rover"]["epochs"]) == (17, pytest.approx(2.5))
    assert main(["data", "mixture", str(folder / "outer.yaml")]) == 0
    assert "50.00%" in capsys.readouterr().out


def test_a_robot_file_is_a_mixture_of_one(folder, capsys):
    assert main(["data", "mixture", str(folder / "arm.yaml"), "--json"]) == 0
    assert probabilities(json.loads(capsys.readouterr().out)["sources"]) == {"arm": 1}
    assert probabilities(run(folder, capsys, [{"mixture": "arm.yaml"}])[0]) == {"arm": 1}


def test_a_source_in_two_mixtures_has_the_sum(folder, capsys):
    sources, _ = run(folder, capsys, [NESTED[0], {"source": "rover.yaml"}])
    assert probabilities(sources) == pytest.approx({"arm": 0.5, "rover": 0.5})


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--drop-missing"], {"arm": 0.5, "rover": 0.25, "again": 0.25}),
        (["--drop=absent,rover"], {"arm": 0.75, "again": 0.25}),
        (["--drop=absent", "--drop=inner"], {"again": 1}),
    ],
)
def test_dropping_prints_the_new_probabilities(folder, capsys, flags, expected):
    sources, err = run(folder, capsys, WITH_ABSENT, *flags)
    assert probabilities(sources) == pytest.approx(expected)
    assert ", ".join(f"{name} {share}" for name, share in expected.items()) in err


def test_a_source_is_found_where_the_user_says(folder, capsys):
    sources, _ = run(folder, capsys, WITH_ABSENT, f"--dataset=absent={folder / 'arm data'}")
    assert probabilities(sources)["absent"] == 0.5


@pytest.mark.parametrize(
    ("entries", "flags", "message"),
    [
        (WITH_ABSENT, [], "absent.yaml: dataset: there is no folder"),
        (WITH_ABSENT, ["--drop=absnt"], "Did you mean 'absent'"),
        (NESTED, ["--dataset=rovr=x"], "Did you mean 'rover'"),
        (NESTED, ["--drop=inner,again"], "no source"),
        (NESTED, ["--drop=arm,again"], "every weight is zero at some step"),
        ([{"source": "absent.yaml"}], ["--drop-missing"], "there is no folder"),
        ([{"mixture": "outer.yaml"}], [], "contains itself"),
        ([{"weight": 1}], [], "give either 'source' or 'mixture'"),
        ([{"source": "arm.yaml", "schedule": {5: 0}}], [], "every weight is zero from step 5"),
    ],
)
def test_a_mistake_is_refused(folder, capsys, entries, flags, message):
    status, err = run(folder, capsys, entries, *flags)
    assert status == 2
    assert message in err
