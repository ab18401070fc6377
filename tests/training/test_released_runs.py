"""Released runs, with their data. Commit d229e47 wrote version 1; add one for a new format."""

import functools
import json
import os
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest

from lbm_jax.cli.main import main
from lbm_jax.errors import LbmError
from lbm_jax.io.schema import load_json
from lbm_jax.io.upgrades import upgrade_part
from lbm_jax.policy.bundle import load_bundle
from lbm_jax.robot.codec import CodecSettings
from lbm_jax.training.config import TrainConfig, config_keys, load_config
from lbm_jax.training.run_record import RunRecord
from lbm_jax.training.train import train

OVERRIDES = {"mixture": "mixture.yaml", "steps": 4, "batch_size": 8, "log_every": 1, "held_out_batches": 0}
MODEL = {"horizon": 8, "width": 8, "depth": 1, "heads": 2, "steps_per_token": 2, "step_width": 8, "text.width": 2}
MODEL |= {"image.size": 16, "image.channels": 4, "image.depth": 1, "image.heads": 2, "history": 1, "image.keypoints": 4}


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
        train(config.model_copy(update={"flow": config.flow.model_copy(update={"huber": 0.5})}), Path("run"))
    train(config, Path("run"))
    assert lines()[2] == {"step": 2, "resumed_from": 2}
    assert [line["loss"] for line in lines()[3:]] == pytest.approx(expected, rel=1e-4)


def test_no_key_of_a_released_run_is_left_to_todays_default(tmp_path):
    """If this fails, add the key to ADDED_KEYS in lbm_jax/io/upgrades.py."""
    with tarfile.open(Path(__file__).with_name("released") / "1.tar.xz") as archive:
        archive.extract("run/config.json", tmp_path, filter="data")
    stored = load_json(tmp_path / "run/config.json", RunRecord).model_dump(exclude_unset=True)

    def lacks(key):
        *groups, leaf = key.split(".")
        return leaf not in functools.reduce(lambda values, group: values.get(group, {}), groups, stored)

    assert list(filter(lacks, config_keys(TrainConfig))) == []
    codec = json.loads((Path(__file__).parents[1] / "policy/released/1/policy.json").read_text())["codec"]
    assert set(upgrade_part(codec, "codec")) == set(CodecSettings.model_fields)


def test_the_run_of_release_d229e47_goes_on_with_what_it_stored(tmp_path, monkeypatch):
    released = Path(os.environ.get("LBM_TEST_DATA", ""), "released/d229e47").resolve()
    if not released.exists():
        pytest.skip("needs the files of a release: set LBM_TEST_DATA to a folder with released/d229e47")
    copy = shutil.copytree(released, tmp_path / "copy", copy_function=shutil.copyfile)
    for folder in filter(Path.is_dir, (copy, *copy.rglob("*"))):
        folder.chmod(0o755)
    monkeypatch.chdir(copy)
    keys = "mixture=mixture.yaml steps=22 batch_size=8 model.width=32 model.depth=1 model.history=1 keep_last=1"
    assert main(["train", "tiny", "--workdir=run", *(f"--config.{key}" for key in keys.split())]) == 0

    old, new = (load_json(folder / "run/config.json", RunRecord) for folder in (released, copy))
    assert {key for key, value in new if value != getattr(old, key)} == {
        "fsdp",
        "steps",
        "starts",
        "recipe",
        "sources",
        "workers",
    }
    assert [each.model_copy(update={"source_keys": {}}) for each in new.sources] == list(old.sources)
    before, after = (load_bundle(folder / "run") for folder in (released, copy))
    assert after.manifest.step == 22
    assert after.codec.settings == before.codec.settings
    np.testing.assert_equal(after.codec.statistics_arrays(), before.codec.statistics_arrays())
