"""Runs the checks on every process, and joins their results into one report."""

import json
import math
import os
import threading
from collections.abc import Callable
from typing import Any

import jax

from lbm_jax.errors import LbmError
from lbm_jax.progress import notice
from lbm_jax.runtime import devices, distributed
from lbm_jax.tools.doctor import checks
from lbm_jax.training.config import TrainConfig
from lbm_jax.training.run_record import describe_start

_CHECKS = {
    "accelerator": checks.check_accelerator,
    "attention": checks.check_attention,
    "bfloat16": checks.check_bfloat16,
    "loader": checks.check_loader,
    "collectives": checks.check_collectives,
    "step": checks.check_step,
}
_JOINT = "collectives", "step"  # If one process left such a check, the others would wait for it.
_LONGEST_CHECK_SECONDS = 900
# Any other variable may hold a secret.
_SHOWN_VARIABLES = "JAX_PLATFORMS", "JAX_OPTIMIZATION_LEVEL", "LBM_PLATFORM", "LIBTPU_INIT_ARGS", "XLA_FLAGS"


def examine(name: str, config: TrainConfig, write: Callable[[dict[str, Any]], None]) -> dict[str, Any]:
    """Returns the report for the config called `name`. Every process of the job must call it.

    It calls `write` with the report so far before each check, since a check may hang or end the process.
    """
    devices.overlap_gpu_collectives()
    results: dict[str, checks.Result] = {}
    for title, check in _CHECKS.items():
        write(_report(name, results | {title: {"ok": False, "problem": "It did not finish."}}))
        notice(f"Checking: {title}.")
        stalled = LbmError(f"The check '{title}' has stalled. A device or a link between hosts may be down.")
        timer = threading.Timer(_LONGEST_CHECK_SECONDS, distributed.abort, [stalled])
        timer.start()
        try:
            every = [json.loads(each) for each in distributed.gather(json.dumps(_run(title, check, config)))]
        finally:
            timer.cancel()
        failed = [number for number, each in enumerate(every) if "problem" in each]
        results[title] = every[failed[0] if failed else 0] | {"ok": not failed}
        if failed and len(every) > 1:
            results[title]["problem"] += f" (On process {', '.join(map(str, failed))}.)"
        elif not failed and title == "loader":  # The slowest holds up the others.
            results[title]["images_per_second"] = len(every) * min(each["images_per_second"] for each in every)
    if needed := results["step"].get("images_per_second"):
        results["loader"]["share_of_need"] = results["loader"].get("images_per_second", 0) / needed
    write(report := _report(name, results))
    return report


def _report(name: str, results: dict[str, checks.Result]) -> dict[str, Any]:
    problems = [f"{title}: {each['problem']}" for title, each in results.items() if "problem" in each]
    return {
        "format_version": 1,
        "ok": not problems,
        "problems": problems,
        "config": name,
        **describe_start(0).model_dump(exclude={"step"}),
        "platform_version": jax.local_devices()[0].client.platform_version,
        "environment": {key: os.environ[key] for key in _SHOWN_VARIABLES if key in os.environ},
        "checks": results,
    }


def _run(title: str, check: Callable[[TrainConfig], checks.Result], config: TrainConfig) -> checks.Result:
    try:
        result = check(config)
    except Exception as error:  # Whatever fails on a new machine belongs in the report.
        problem = f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"
        if title in _JOINT and jax.process_count() > 1:
            raise LbmError(f"{title}: {problem}") from None
        return {"problem": problem}
    return {key: None if isinstance(each, float) and not math.isfinite(each) else each for key, each in result.items()}
