"""Runs that releases wrote, with their data. Never regenerate one; add one for a new format."""

import json
import tarfile
from pathlib import Path

import pytest

from lbm_jax.errors import LbmError
from lbm_jax.training.config import load_config
from lbm_jax.training.run import train

OVERRIDES = {"mixture": "mixture.yaml", "steps": 4, "batch_size": 8, "log_every": 1, "held_out_batches": 0}
MODEL = {"horizon": 8, "width": 8, "depth": 1, "heads": 2, "steps_per_token": 2, "step_width": 8, "text.width": 2}
MODEL |= {"image.size": 16, "image.channels": 4, "image.convolutions": 1, "image.keypoints": 4}


@pytest.mark.parametrize("version", ["1"])
def test_a_released_run_goes_on_as_it_did(version, tmp_path, monkeypatch):
    """It has the losses of four steps, and the checkpoint of the second."""
    with tarfile.open(Path(__file__).with_name("released") / f"{version}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)

    def lines():
        return [json.loads(line) for line in Path("run/metrics.jsonl").read_text().splitlines()]

    expected = [line["loss"] for line in lines()[2:]]
    config = load_config("tiny", OVERRIDES | {f"model.{key}": value for key, value in MODEL.items()})
    with pytest.raises(LbmError, match=r"flow\.huber"):
        train(config, Path("run"), given=["flow.huber"])
    train(config, Path("run"))
    assert lines()[2] == {"step": 2, "resumed_from": 2}
    assert [line["loss"] for line in lines()[3:]] == pytest.approx(expected, rel=1e-4)
