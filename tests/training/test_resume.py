"""A resume keeps what the run stored, and takes from the command only what the user states."""

import json
import shutil

import numpy as np
import pytest

from lbm_jax import LbmError
from lbm_jax.data.sources.source import open_source
from lbm_jax.io import builtin
from lbm_jax.io.schema import load_json
from lbm_jax.policy.bundle import load_bundle
from lbm_jax.training.config import load_config
from lbm_jax.training.resume import resumed_access, resumed_config
from lbm_jax.training.run_record import RunRecord
from lbm_jax.training.train import train
from tests.support import toys


@pytest.fixture
def record(toy_run):
    return load_json(toy_run / "config.json", RunRecord)


def test_a_run_keeps_its_config_and_statistics_when_the_defaults_change(toy_run, tmp_path, monkeypatch, capsys):
    """To the run, the sizes that the command no longer gives look like new defaults."""
    run = shutil.copytree(toy_run, tmp_path / "run")
    monkeypatch.setattr("lbm_jax.training.preparation.extend_codec", lambda *_: pytest.fail("It was fitted again."))
    train(load_config("tiny"), run, recipe="tiny")
    assert "The run keeps the config that it began with: mixture=" in capsys.readouterr().err
    before, after = load_bundle(toy_run), load_bundle(run)
    assert after.manifest == before.manifest
    np.testing.assert_equal(after.codec.statistics_arrays(), before.codec.statistics_arrays())
    assert json.loads((run / "metrics.jsonl").read_text().splitlines()[-1]) == {"step": 6, "resumed_from": 6}


def test_another_built_in_config_is_refused(toy_run, toy_overrides, tmp_path):
    run = shutil.copytree(toy_run, tmp_path / "run")
    stored = json.loads((run / "config.json").read_text()) | {"recipe": "small"}
    stored["optimizer"]["clip_norm"] = 7
    (run / "config.json").write_text(json.dumps(stored))
    with pytest.raises(LbmError, match=r"began with optimizer\.clip_norm=7"):
        train(load_config("tiny", toy_overrides), run, recipe="tiny")


def test_a_users_file_states_its_own_keys_and_not_those_of_the_config_that_it_runs(record, tmp_path):
    file = tmp_path / "mine.py"
    file.write_text(
        "import runpy\n"
        "def get_config():\n"
        f"    config = runpy.run_path({str(builtin.find('config', 'tiny'))!r})['get_config']()\n"
        "    config.update({'seed': 7, 'optimizer': {'clip_norm': 3.0}})\n"
        "    config.keep_last = 2\n"  # It has that value already.
        "    return config\n"
    )
    stored = record.model_copy(update={"keep_last": 9})
    config = resumed_config(load_config(str(file), {"steps": "9"}), stored, "config.json")
    assert config.keep_last == 2
    assert (config.seed, config.optimizer.clip_norm, config.steps) == (7, 3.0, 9)
    assert (config.batch_size, config.mixture, config.model) == (record.batch_size, record.mixture, record.model)


def test_the_keys_of_a_job_are_not_kept(record):
    stored = record.model_copy(update={"fsdp": 8, "workers": 12, "wandb": "team/project"})
    config = resumed_config(load_config("tiny", {"workers": 1}), stored, "config.json")
    assert (config.fsdp, config.workers, config.wandb) == ("auto", 1, "")


@pytest.mark.parametrize(("in_file", "expected"), [({}, 0.5), ({"held_out": 0.25}, 0.25)])
def test_a_source_keeps_its_split_unless_its_file_states_another(record, tmp_path, in_file, expected):
    stored = record.model_copy(
        update={"mappings": {"arm": record.mappings["arm"].model_copy(update={"held_out": 0.5})}}
    )
    source = open_source(toys.write_source(tmp_path, toys.ARM, **in_file), resumed_access(None, stored))
    assert source.spec.held_out == expected
