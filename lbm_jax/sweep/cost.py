"""Estimates what a sweep's trials would cost. It needs no dataset, unless the weights depend on the datasets' sizes."""

import dataclasses
from typing import Any

from lbm_jax.io import atomic, builtin
from lbm_jax.io.schema import on_one_line
from lbm_jax.sweep import folder
from lbm_jax.sweep.plan import Plan
from lbm_jax.sweep.space import OPTIMUM, SUGGESTED, Candidate
from lbm_jax.sweep.stage import Stage
from lbm_jax.training.config import TrainConfig
from lbm_jax.training.planning.outline import Outline
from lbm_jax.training.planning.targets import Target
from lbm_jax.training.planning.workload import Workload


def estimate(plan: Plan, target: Target, utilisation: float) -> dict[str, Any]:
    """Returns the steps, samples, FLOPs and hours of each trial and of the whole sweep.

    It writes into the plan's workdir. A trial that is yet to be chosen counts as the baseline.
    """
    plan.recordings.write_sources()
    workloads: dict[str, Workload] = {}

    def flops(config: TrainConfig) -> float:
        if (key := config.model.model_dump_json()) not in workloads:
            workloads[key] = Workload.of(config, 1)
        work = dataclasses.replace(workloads[key], config=config, outline=Outline.of(config.mixture))
        return work.flops_per_step() * config.steps

    def row(stage: Stage, number: int | None, label: str, candidate: Candidate | None) -> dict[str, Any]:
        counted = candidate or plan.space.baseline
        mixture = plan.request.workdir / "mixture.yaml"
        folder.write_mixture(mixture, plan, counted, "")
        configs = [stage.with_keys(counted.keys | {"mixture": str(mixture)})]
        if (tuned := plan.finetune_config(stage, configs[0])) and (robot := plan.robot(stage)):
            alone = plan.request.workdir / "robot.yaml"
            atomic.write_bytes(
                alone, on_one_line({"sources": [{"source": builtin.reference("source", robot)}]}).encode()
            )
            configs.append(tuned.model_copy(update={"mixture": str(alone)}))
        runs = len(stage.seeds)
        operations = sum(map(flops, configs))
        return {
            "trial": number,
            "label": label,
            "shares": candidate and candidate.shares,
            "config": candidate and candidate.keys,
            "runs": runs,
            "steps": runs * sum(each.steps for each in configs),
            "samples": runs * sum(each.steps * each.batch_size for each in configs),
            "flops": runs * operations,
            "hours": target.seconds(runs * operations, utilisation) / 3600,
        }

    later = OPTIMUM if plan.spec.strategy == "regression" else SUGGESTED
    rows = [row(plan.search, number, each.label if each else later, each) for number, each in enumerate(plan.trials)]
    if plan.confirmation.seeds:
        rows.append(row(plan.confirmation, None, "confirm winner", None))
        rows.append(row(plan.confirmation, None, "confirm baseline", plan.space.baseline))
    totals = {key: sum(each[key] for each in rows) for key in ("runs", "steps", "samples", "flops", "hours")}
    return {"trials": len(plan.trials), "planned": rows, **totals, "utilisation": utilisation}
