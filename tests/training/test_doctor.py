import json
import os
import subprocess
import sys

import pytest

from lbm_jax import load_config
from lbm_jax.cli.main import main
from lbm_jax.model.layers import attention
from lbm_jax.tools.doctor import checks, report
from tests.support import compiling, jobs

SMALL = {"model.width": 32, "model.depth": 1, "model.image.size": 16, "batch_size": 4}


def test_a_gpu_that_jax_does_not_use_fails_and_is_in_the_report(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(checks.hardware_utils, "has_visible_nvidia_gpu", lambda: True)
    crashing = {"step": lambda config: 1 / 0, "loader": lambda config: {"images_per_second": 1}}
    monkeypatch.setattr(report, "_CHECKS", {"accelerator": checks.check_accelerator} | crashing)
    monkeypatch.setenv("HF_TOKEN", "hush")
    assert main(["doctor", "tiny", f"--out={tmp_path / 'report.json'}"]) == 2
    assert "EXTRA=cuda" in capsys.readouterr().err
    text = (tmp_path / "report.json").read_text()
    assert [each["ok"] for each in json.loads(text)["checks"].values()] == [False, False, True]
    assert "ZeroDivisionError" in text
    assert "hush" not in text


def test_a_fused_kernel_that_ignores_the_mask_is_found(monkeypatch):
    config = load_config("tiny")
    assert "problem" not in checks.check_attention(config)
    monkeypatch.setattr(attention, "uses_cudnn", lambda *_: True)
    monkeypatch.setattr(attention, "_with_cudnn", lambda q, k, v, *_: attention.attend(q, k, v, cudnn=False))
    assert "disagrees" in checks.check_attention(config)["problem"]


@pytest.mark.integration
def test_a_layer_that_is_wrong_only_in_bfloat16_is_found(monkeypatch):
    monkeypatch.setattr(attention, "uses_cudnn", lambda dtype, size: dtype == "bfloat16")
    monkeypatch.setattr(attention, "_with_cudnn", lambda q, k, v, *_: -8 * attention.attend(q, k, v, cudnn=False))
    assert "disagrees" in checks.check_bfloat16(load_config("tiny", SMALL))["problem"]


@pytest.mark.slow
def test_a_job_of_two_processes_is_examined_with_no_hub(tmp_path):
    command = [sys.executable, "-m", "lbm_jax", "doctor", "tiny", *(f"--config.{k}={v}" for k, v in SMALL.items())]
    command += [f"--coordinator=127.0.0.1:{jobs.free_port()}", "--processes=2", f"--out={tmp_path / 'report.json'}"]
    environment = os.environ | compiling.QUICKLY | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path)}
    processes = [subprocess.Popen([*command, f"--process={number}"], env=environment) for number in (0, 1)]
    assert [each.wait(jobs.TIMEOUT) for each in processes] == [0, 0]
    found = json.loads((tmp_path / "report.json").read_text())
    assert (found["ok"], found["processes"]) == (True, 2)
    assert 0 < found["checks"]["bfloat16"]["gradient_error"] < 0.1
    assert found["checks"]["collectives"]["reduce_scatter_gb_per_second"] > 0
    assert found["checks"]["loader"]["share_of_need"] > 0
