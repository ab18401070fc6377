"""Runs the checks on every process, and joins their results into one report."""

import json
import math
import os
from collections.abc import Callable
from typing import Any

import jax

from lbm_jax.progress import notice
from lbm_jax.runtime import devices, distributed
from lbm_jax.tools.doctor import checks
from lbm_jax.training.config import TrainConfig
from lbm_jax.training.run_record import describe_start

_CHECKS = {
    "accelerator": checks.check_accelerator,
    "attention": checks.check_attention,
    "bfloat16": checks.check_bfloat16,
    "step": checks.check_step,
    "collectives": checks.check_collectives,
    "loader": checks.check_loader,
}
# Any other variable may hold a secret.
_SHOWN_VARIABLES = "JAX_PLATFORMS", "JAX_OPTIMIZATION_LEVEL", "LBM_PLATFORM", "LIBTPU_INIT_ARGS", "XLA_FLAGS"


def examine(name: str, config: TrainConfig) -> dict[str, Any]:
    """Returns the report for the config called `name`. Every process of the job must call it."""
    devices.overlap_gpu_collectives()
    results = {}
    problems = []
    for title, check in _CHECKS.items():
        notice(f"Checking: {title}.")
        every = [json.loads(each) for each in distributed.gather(json.dumps(_run(check, config)))]
        failed = [number for number, each in enumerate(every) if "problem" in each]
        results[title] = every[failed[0] if failed else 0] | {"ok": not failed}
        if failed:
            where = f" (process {', '.join(map(str, failed))})" if len(every) > 1 else ""
            problems.append(f"{title}{where}: {results[title]['problem']}")
        elif title == "loader":  # The slowest holds up the others.
            results[title]["images_per_second"] = len(every) * min(each["images_per_second"] for each in every)
    if needed := results["step"].get("images_per_second"):
        results["loader"]["share_of_need"] = results["loader"].get("images_per_second", 0) / needed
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


def _run(check: Callable[[TrainConfig], checks.Result], config: TrainConfig) -> checks.Result:
    try:
        result = check(config)
    except Exception as error:  # Whatever fails on a new machine belongs in the report.
        return {"problem": f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"}
    return {key: None if isinstance(each, float) and not math.isfinite(each) else each for key, each in result.items()}
