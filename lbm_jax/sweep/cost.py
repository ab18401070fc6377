"""Estimates what a sweep's trials would cost. It needs no dataset, unless the weights depend on the datasets' sizes."""

import dataclasses
from typing import Any

import jax

from lbm_jax.io import atomic, builtin
from lbm_jax.io.schema import on_one_line
from lbm_jax.parallel import usable_cores
from lbm_jax.sweep import folder
from lbm_jax.sweep.plan import Plan
from lbm_jax.sweep.space import OPTIMUM, SUGGESTED, Candidate
from lbm_jax.sweep.stage import Stage
from lbm_jax.training.config import TrainConfig
from lbm_jax.training.loop import loader_workers
from lbm_jax.training.planning.costs import loader_core_seconds, step_costs
from lbm_jax.training.planning.outline import Outline
from lbm_jax.training.planning.targets import Target
from lbm_jax.training.planning.timing import StepTime, peak_of_all, time_step
from lbm_jax.training.planning.workload import Workload
from lbm_jax.training.sharding import count_microbatches

_RUN_SECONDS = 10  # To open a run's data, save its policy and score it offline.
_COMPILING_SECONDS = 120  # On a target, for each model.
_LARGEST_TIMED = 50e6  # Weights. A larger model's step would take minutes to time, or not fit.


class _Clock:
    """Estimates the runs' times on a target, or without one by timing each model's step on this machine."""

    def __init__(self, target: Target | None, utilisation: float) -> None:
        self._target = target
        self._utilisation = utilisation
        self._workloads: dict[str, Workload] = {}
        self._timed: dict[str, StepTime] = {}

    def workload(self, config: TrainConfig) -> Workload:
        """Returns a config's workload. Building a model's shapes is slow, so configs share them."""
        if (key := config.model.model_dump_json()) not in self._workloads:
            self._workloads[key] = Workload.of(config, 1)
        chips = self._target.chips if self._target else 1
        return dataclasses.replace(
            self._workloads[key],
            config=config,
            outline=Outline.of(config.mixture),
            chips=chips,
            group=self._target.fsdp_group(config.fsdp) if self._target else 1,
            microbatches=count_microbatches(1, -(-config.batch_size // chips), config.microbatch),
        )

    def run_seconds(self, work: Workload) -> float:
        """Returns the time of one run, without compiling."""
        return _RUN_SECONDS + work.config.steps * self._step_seconds(work)

    def compiling_seconds(self) -> float:
        """Returns the time to compile the models of all the runs so far, once each."""
        untimed = len(self._workloads) - len(self._timed)
        return untimed * _COMPILING_SECONDS + sum(each.first_seconds for each in self._timed.values())

    def _step_seconds(self, work: Workload) -> float:
        if self._target:
            return step_costs(work, self._target, self._utilisation, in_bucket=False).seconds
        config = work.config
        if work.weights > _LARGEST_TIMED:
            devices = work.flops_per_step() / (self._utilisation * peak_of_all(config))
        else:
            if (key := config.model.model_dump_json()) not in self._timed:
                self._timed[key] = time_step(config)
            timed = self._timed[key]
            devices = timed.seconds * config.batch_size / timed.work.config.batch_size
        if jax.default_backend() == "cpu":  # The loader and the step share the cores.
            return devices + loader_core_seconds(work) / usable_cores()
        return max(devices, loader_core_seconds(work) / max(1, loader_workers(config)))


def estimate(plan: Plan, target: Target | None, utilisation: float) -> dict[str, Any]:
    """Returns the steps, samples, FLOPs and hours of each trial and of the whole sweep, on `target` or on this machine.

    It writes into the plan's workdir. A trial that is yet to be chosen counts as the baseline.
    """
    plan.recordings.write_sources()
    clock = _Clock(target, utilisation)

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
        works = list(map(clock.workload, configs))
        return {
            "trial": number,
            "label": label,
            "shares": candidate and candidate.shares,
            "config": candidate and candidate.keys,
            "runs": runs,
            "steps": runs * sum(each.steps for each in configs),
            "samples": runs * sum(each.steps * each.batch_size for each in configs),
            "flops": runs * sum(work.flops_per_step() * work.config.steps for work in works),
            "hours": runs * sum(map(clock.run_seconds, works)) / 3600,
        }

    later = OPTIMUM if plan.spec.strategy == "regression" else SUGGESTED
    rows = [row(plan.search, number, each.label if each else later, each) for number, each in enumerate(plan.trials)]
    if plan.confirmation.seeds:
        rows.append(row(plan.confirmation, None, "confirm winner", None))
        rows.append(row(plan.confirmation, None, "confirm baseline", plan.space.baseline))
    totals = {key: sum(each[key] for each in rows) for key in ("runs", "steps", "samples", "flops", "hours")}
    totals["hours"] += clock.compiling_seconds() / 3600
    return {"trials": len(plan.trials), "planned": rows, **totals, "utilisation": utilisation}
