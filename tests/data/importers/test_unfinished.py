"""What other commands make of an import that stopped, or that skipped episodes."""

import json

import numpy as np
import pytest

from lbm_jax import LbmError, open_dataset
from lbm_jax.cli.main import main
from tests.data.importers.test_lerobot import TABLE, VIDEO, change_column
from tests.support import toys

JOINTS = [{"name": "joints", "kind": "joints", "size": 2}]
ROBOT = {"name": "toy", "rate_hz": 30, "state": JOINTS, "action": JOINTS}


def write_source(out, **keys):
    keys |= {"embodiment": ROBOT, "dataset": str(out), "state": "observation/state", "action": "action"}
    return toys.write_yaml(out.parent / "toy.yaml", keys)


def test_an_import_that_stopped_is_refused_until_it_is_finished(lerobot_set, imports, refuses, out, capsys):
    root = lerobot_set("v2.1_images")
    whole = (root / TABLE).read_bytes()
    (root / TABLE).write_bytes(whole[:600])
    refuses(root)
    mixture = toys.write_yaml(out.parent / "mixture.yaml", {"sources": [{"source": write_source(out).name}]})
    for command in (
        ["init", out, "--out", out.parent / "robot.yaml"],
        ["data", "check", out, "--out", out.parent / "audit.html"],
        ["data", "inspect", out],
        ["data", "resize", out, "--out", out.parent / "small"],
        ["train", "tiny", f"--config.mixture={mixture}", "--workdir", out.parent / "run"],
    ):
        assert main(list(map(str, command))) == 2
        assert "unfinished import, with 1 of 3 episodes" in capsys.readouterr().err
    assert len(open_dataset(out, partial=True)) == 1
    assert main(["data", "resize", str(out), "--out", str(out.parent / "small"), "--partial"]) == 0
    with pytest.raises(LbmError, match="unfinished import"):
        open_dataset(out.parent / "small")
    capsys.readouterr()
    (root / TABLE).write_bytes(whole)
    assert imports(root)["added"] == 2
    assert len(open_dataset(out)) == 3


def test_the_audit_and_exclude_show_the_origins_ids(lerobot_set, imports, out, capsys):
    root = lerobot_set("v2.1_video")
    (root / VIDEO).unlink()
    change_column(root / TABLE.replace("1.parquet", "2.parquet"), "action", [[np.nan, 0.0]] * 4)
    imports(root, "--skip-missing")
    page = out.parent / "audit.html"
    assert main(["data", "check", str(write_source(out, held_out=0)), "--json", "--out", str(page)]) == 0
    (found,) = (each for each in json.loads(capsys.readouterr().out)["findings"] if each["kind"] == "non_finite")
    assert "episode 1 (origin 2)" in found["message"]
    assert (found["episodes"], found["origin_ids"], found["fix"]["yaml"]) == ([1], ["2"], "exclude: [1]")
    assert "Episode 1 (origin 2), step" in page.read_text()
    assert main(["data", "mixture", str(write_source(out, held_out=0, exclude=[1]))]) == 0
    assert "exclude leaves out episode 1 (origin 2)" in capsys.readouterr().err
