import json
import os
import re
import shlex
import subprocess
import sys

import pytest

from lbm_jax import Policy
from lbm_jax.cli.main import main
from tests.support import toys

pytestmark = pytest.mark.integration


def test_the_page_runs_as_written(pytestconfig, rlds_root, t5_folder, tmp_path, monkeypatch):
    """Only the model is made smaller."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DATASETS", str(rlds_root))
    small = toys.flags(toys.SMALL_MODEL | {"model.text.encoder": t5_folder, "batch_size": 10})
    page = (pytestconfig.rootpath / "docs/own-data.md").read_text()
    for language, block in re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL):
        if language != "sh":
            (tmp_path / block.split()[1]).write_text(block)
            continue
        for line in block.splitlines():
            program, *arguments = map(os.path.expandvars, shlex.split(line))
            if program == "python":
                subprocess.run([sys.executable, *arguments], check=True)
            else:
                assert main(arguments + small * (arguments[0] == "train")) == 0
    last = json.loads((tmp_path / "runs/my_arm/metrics.jsonl").read_text().splitlines()[-1])
    assert (last["step"], last["share/my_arm"], last["share/bridge"]) == (20, 0.2, 0.8)
    policy = Policy.load("runs/my_arm")
    assert policy.infer(policy.example_observation("my_arm"), embodiment="my_arm")["actions"].shape == (8, 7)
