import json

import pytest

from lbm_jax.cli.main import main
from tests.support import toys


@pytest.fixture
def write_sweep(tmp_path, toy_overrides):
    """Of the two toy robots, with a list of one trial."""

    def write(**changes):
        config = toy_overrides | {"steps": 6, "held_out_batches": 0, "save_every": 100}
        content = {
            "base": "tiny",
            "config": config | changes.pop("config", {}),
            "strategy": "list",
            "trials": [{"weights": {"arm": 1}}],
            "objective": {"sources": "arm", "samples": 4},
            "confirmation": {"seeds": 0},
        }
        if changes.get("strategy", "list") != "list":
            del content["trials"]
        return toys.write_yaml(tmp_path / "mon essai.yaml", content | changes)

    return write


@pytest.fixture
def sweep(tmp_path, capsys):
    """Runs the command in this process, and returns its JSON or its error."""

    def run(file, *flags, status=0):
        capsys.readouterr()
        assert main(["sweep", str(file), f"--workdir={tmp_path / 'la recherche'}", "--json", *flags]) == status
        out, err = capsys.readouterr()
        return err if status else json.loads(out)

    return run
