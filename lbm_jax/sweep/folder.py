"""A sweep's folder. Its `sweep.json` makes sure that trials on any machine have the same settings and data."""

import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import filelock

from lbm_jax.data.mixture import open_mixture
from lbm_jax.data.sources.source import Source
from lbm_jax.errors import LbmError
from lbm_jax.io import atomic, builtin, cache, differences
from lbm_jax.io.schema import on_one_line
from lbm_jax.io.upgrades import SOURCE_KEYS
from lbm_jax.sweep.objective import open_targets
from lbm_jax.sweep.plan import Plan
from lbm_jax.sweep.space import Candidate
from lbm_jax.sweep.spec import SWEEP_FILE, SweepRecord, read_sweep
from lbm_jax.sweep.study import JOURNAL_FILE
from lbm_jax.training.config import recipe_name
from lbm_jax.training.run_record import MAY_CHANGE, MODEL_MAY_CHANGE, SOURCE_MAY_CHANGE

REPORT_FILE = "report.html"
RESULTS_FILE = "results.json"
BEST_FILE = "best_mixture.yaml"


def set_up(plan: Plan) -> tuple[SweepRecord, dict[str, Source]]:
    """Records and opens the data, and starts the sweep or checks that it matches the one in the workdir."""
    workdir = plan.request.workdir
    if workdir.exists() and not workdir.is_dir():
        raise LbmError(f"--workdir: {workdir} is a file. Name a folder.")
    workdir.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(workdir / ".set-up.lock"):
        before = check_same(plan)
        if not before:
            plan.recordings.write_sources()
        plan.recordings.record()
        opened = {source.name: source for source in open_mixture(plan.tree, plan.access).sources}
        targets = [each for stage in (plan.search, plan.confirmation) for each in open_targets(plan, stage, opened)]
        data = {source.name: _describe(source) for source in (*opened.values(), *targets)}
        if before:
            _refuse_differences(workdir, before.data, data)
            return before, opened
        record = _record(plan).model_copy(update={"id": uuid.uuid4().hex[:16], "data": data})
        atomic.write_json(workdir / SWEEP_FILE, record.model_dump(mode="json"))
    return record, opened


def check_same(plan: Plan) -> SweepRecord | None:
    """Returns the workdir's record, or None if no sweep has begun, and checks that all but its data match the plan."""
    workdir = plan.request.workdir
    if not (before := read_sweep(workdir)):
        for name in (
            each for each in (JOURNAL_FILE, REPORT_FILE, RESULTS_FILE, BEST_FILE) if (workdir / each).exists()
        ):
            raise LbmError(
                f"--workdir: {workdir} has '{name}' but no {SWEEP_FILE}. Restore that, or name a new folder."
            )
        return None
    keys = dict.fromkeys(MAY_CHANGE - {"steps"} | {"seed"}, True) | {"model": MODEL_MAY_CHANGE - {"euler_steps"}}
    if any(each.augment.changes_images for each in before.configs.values()):  # The cache would fix their views.
        del keys["feature_cache_gb"]
    free: Any = {"configs": {"__all__": keys}, "data": True}
    old, new = (each.model_dump(mode="json", exclude=free) for each in (before, _record(plan)))
    _refuse_differences(workdir, old["settings"] | old["configs"], new["settings"] | new["configs"])
    return before


def write_mixture(path: Path, plan: Plan, candidate: Candidate, description: str) -> None:
    """Writes a candidate's mixture file.

    It has every source in the same order, so that the layout, the statistics and the instructions never differ.
    """
    lines = ["format_version: 1", f"description: {on_one_line(description)}", "sources:"]
    files = plan.tree.sources()
    for name, weight in plan.space.weights(candidate).items():
        file = files[name].absolute()
        beside = path.absolute().parent
        source = f"./{file.relative_to(beside)}" if file.is_relative_to(beside) else builtin.reference("source", file)
        lines.append(f"  - {on_one_line({'source': source, 'weight': float(f'{weight:.7g}')})}")
    atomic.write_bytes(path, "".join(f"{line}\n" for line in lines).encode())


def _record(plan: Plan) -> SweepRecord:
    stages = {"search": plan.search, "confirm": plan.confirmation}
    spec = plan.spec
    settings = spec.model_dump(
        mode="json", exclude_defaults=True, include={"record", "weights", "keys", "strategy", "trials", "budget"}
    )
    settings["baseline"] = {name: round(weight, 7) for name, weight in plan.space.weights(plan.space.baseline).items()}
    settings["order"] = {
        "weights": list(plan.space.groups),
        "keys": list(spec.keys),
        "sources": list(plan.space.sources),
    }
    settings["seeds"] = {name: list(stage.seeds) for name, stage in stages.items()}
    settings["objective"] = {
        name: each.objective.model_dump(mode="json", exclude_defaults=True) for name, each in stages.items()
    }
    return SweepRecord(
        settings=settings,
        configs={name: stage.config for name, stage in stages.items()},
        recipes={name: recipe_name(stage.base) for name, stage in stages.items()},
    )


def _describe(source: Source) -> dict[str, Any]:
    """Returns what `sweep.json` records of a source.

    Defaults are left out, so that a later release's new keys are no change. Those that may improve are kept.
    """
    mapping = source.spec.model_dump(mode="json", exclude=SOURCE_MAY_CHANGE | {"description"}, exclude_defaults=True)
    mapping |= source.spec.model_dump(mode="json", include=set(SOURCE_KEYS))
    finetune = source.spec.finetune.model_dump(mode="json", exclude_defaults=True)
    robot = source.embodiment.model_dump(mode="json", exclude_defaults=True, exclude={"description"})
    return mapping | {"finetune": finetune, "embodiment": cache.digest(robot), "data": source.digest()}


def _refuse_differences(workdir: Path, old: Mapping[str, Any], new: Mapping[str, Any]) -> None:
    if found := tuple(differences.compare(old, new)):
        raise LbmError(
            f"{workdir / SWEEP_FILE}: the sweep began with {differences.listed(found)}\nIts trials could not be "
            "compared with new ones. Repeat the first command on the same data, or name a new --workdir."
        )
