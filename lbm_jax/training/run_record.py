"""A run's `config.json`, which makes sure that a folder only ever continues the run that it began."""

import contextlib
import datetime
import functools
import hashlib
import importlib.metadata
import platform
import re
import subprocess
from pathlib import Path
from typing import Any

import jax
import pydantic

import lbm_jax
from lbm_jax.data.sources.spec import SourceSpec
from lbm_jax.errors import LbmError
from lbm_jax.io import atomic
from lbm_jax.io.differences import compare, listed
from lbm_jax.io.schema import Document, Schema, load_json
from lbm_jax.io.upgrades import upgrade_config, upgrade_part
from lbm_jax.model.encoders.choice import ImageEncoderReference
from lbm_jax.policy.manifest import MANIFEST_FILE, POLICY_FOLDER, TextEncoderReference, TrainedSource, TuningReference
from lbm_jax.robot.codec import CodecSettings
from lbm_jax.robot.embodiment import NOT_TRAINED_ON
from lbm_jax.robot.layout import Layout
from lbm_jax.training.config import TrainConfig
from lbm_jax.training.run_folder import CHECKPOINTS_FOLDER, RunFolder

_PACKAGE = Path(lbm_jax.__file__).parent
_LIBRARIES = (
    *("jax", "jaxlib", "libtpu", "flax", "optax", "orbax-checkpoint", "numpy", "scipy"),
    *("grain", "transformers", "pillow", "simplejpeg", "cykooz-resizer"),
)

CONFIG_FILE = "config.json"

# These leave the samples and the model as they are. `steps` also stretches the learning rate's decay.
MAY_CHANGE = {"steps", "log_every", "save_every", "held_out_batches", "workers", "fsdp", "mixture", "microbatch"}
MAY_CHANGE |= {"keep_last", "keep_every", "stall_seconds", "skip_limit", "wandb", "held_out_errors", "frame_cache_gb"}
MAY_CHANGE |= {"save_minutes", "feature_cache_gb"}
MODEL_MAY_CHANGE = {"scan", "remat", "cudnn", "euler_steps"}
SOURCE_MAY_CHANGE = {"dataset", "embodiment", "review", "checked", "expect"}  # Files may move, and notes do not train.
_MAY_DIFFER_BETWEEN_HOSTS = {"workers", "mixture"}
_HISTORY = {"id", "starts", "changes", "recipe"}
_FIXED = re.compile(r"optimizer\.muon\b")  # AdamW and Muon have different optimizer states.
# A fine-tune's checkpoints hold only a part of the model.
_FIXED_IN_A_FINETUNE = re.compile(rf"{_FIXED.pattern}|(no )?(tuning|layout|model|optimizer\.freeze_encoder)\b")


class Start(Schema):
    """Records when, on what hardware and with which versions a job started or resumed the run."""

    step: int
    time: str
    processes: int
    devices: str
    versions: dict[str, str]


def describe_start(step: int) -> Start:
    """Returns the record of this job's start at `step`."""
    return Start(
        step=step,
        time=datetime.datetime.now(datetime.UTC).isoformat(),
        processes=jax.process_count(),
        devices=f"{jax.device_count()} x {jax.devices()[0].device_kind}",
        versions=_versions(),
    )


@functools.cache
def _versions() -> dict[str, str]:
    versions = {"lbm-jax": lbm_jax.__version__, "code": _source_digest(), "python": platform.python_version()}
    if commit := _commit():
        versions["commit"] = commit
    for name in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions


def _source_digest() -> str:
    """Returns a digest of the package's source, which also tells apart installed copies and uncommitted edits."""
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(_PACKAGE.rglob("*.py")))).hexdigest()[:16]


def _commit() -> str:
    if not (_PACKAGE.parent / ".git").exists():  # Git would find the repository around a virtual environment.
        return ""
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        return subprocess.run(command, cwd=_PACKAGE, capture_output=True, text=True, timeout=30).stdout.strip()
    except (OSError, subprocess.TimeoutExpired):
        return ""


class Change(Schema):
    """Records a change that the user allowed on a resume, and what the checkpoints up to its step were written with."""

    step: int
    differences: tuple[str, ...]
    layout: Layout
    image_encoder: ImageEncoderReference | None = None


class RunRecord(Document, TrainConfig):
    """Holds a run's config, what the names in it resolved to, and the run's history."""

    sources: tuple[TrainedSource, ...]
    mappings: dict[str, SourceSpec]
    layout: Layout
    codec: CodecSettings
    data_digest: str  # Of the statistics and the instructions.
    data: dict[str, str]  # A digest of each source's whole dataset, and of its review.
    text_encoder: TextEncoderReference
    image_encoder: ImageEncoderReference | None = None
    tuning: TuningReference | None = None
    id: str
    starts: tuple[Start, ...]
    changes: tuple[Change, ...] = ()
    recipe: str = ""  # The built-in config that the command named.

    @pydantic.model_validator(mode="before")
    @classmethod
    def _upgrade(cls, stored: Any) -> Any:
        if not isinstance(stored, dict) or not isinstance(stored.get("model"), dict):
            return stored
        record = upgrade_config(stored)
        record["codec"] = upgrade_part(record.get("codec") or _implied_codec(record), "codec")
        if isinstance(record.get("mappings"), dict):
            record["mappings"] = {name: upgrade_part(each, "source") for name, each in record["mappings"].items()}
        return record


def _implied_codec(record: dict[str, Any]) -> dict[str, Any]:
    """Returns the settings of a run that did not store them, which followed from its model."""
    model = record["model"]
    return {
        "horizon": model.get("horizon"),
        "image_size": model["image"].get("size"),
        "image_crop": model["image"].get("crop"),
        "image_filter": (record.get("image_encoder") or {}).get("vit", {}).get("filter", "bilinear"),
        "clip": 1.5,
        "history": model["history"],
        "history_seconds": model["history_seconds"],
    }


def read_record(run: RunFolder) -> RunRecord | None:
    """Returns the run's record, or None where a new run may start: in a new folder, or one whose run never saved."""
    if run.has(CONFIG_FILE):
        record = load_json(run.place / CONFIG_FILE, RunRecord)
        if run.saved_steps():
            return record
        if run.has(POLICY_FOLDER):
            raise LbmError(f"--workdir: {run.place} has a policy, but no checkpoint to go on from. Name a new folder.")
        return None
    for name in filter(run.has, (CHECKPOINTS_FOLDER, POLICY_FOLDER, MANIFEST_FILE)):
        raise LbmError(f"--workdir: {run.place} has '{name}' but no {CONFIG_FILE}. Restore that, or name a new folder.")
    return None


def write_record(run: RunFolder, record: RunRecord) -> None:
    """Writes the run's `config.json`, and uploads it if the run is in a bucket."""
    atomic.write_json(run.local / CONFIG_FILE, record.model_dump(mode="json"))
    run.push(CONFIG_FILE)


def continued(run: RunFolder, before: RunRecord, now: RunRecord, step: int, allow_changes: bool) -> RunRecord:
    """`now` with the history of `before`, for a resume from `step`."""
    ignored: dict[str, Any] = dict.fromkeys(MAY_CHANGE, True)
    if before.has_fixed_views != now.has_fixed_views:
        del ignored["feature_cache_gb"]
    found = _differences(before, now, ignored | {"model": MODEL_MAY_CHANGE})
    pattern = _FIXED_IN_A_FINETUNE if before.tuning or now.tuning else _FIXED
    if fixed := tuple(each for each in found if pattern.match(each)):
        raise LbmError(
            f"{run.place / CONFIG_FILE}: the run began with {listed(fixed)}\nRepeat the first command to resume, or "
            "name a new --workdir."
        )
    if found and not allow_changes:
        raise LbmError(
            f"{run.place / CONFIG_FILE}: the run began with {listed(found)}\nRepeat the first command on the same "
            "data to resume, pass --allow-changes to go on with these, or name a new --workdir."
        )
    # Later checkpoints may have been taken away, and those that replace them will be of the new kind.
    changes = [change.model_copy(update={"step": min(change.step, step)}) for change in before.changes]
    if found:
        changes.append(Change(step=step, differences=found, layout=before.layout, image_encoder=before.image_encoder))
    history = {"id": before.id, "starts": before.starts + now.starts, "changes": tuple(changes)}
    return now.model_copy(update=history | {"recipe": now.recipe or before.recipe})


def check_same_job(first: RunRecord, own: RunRecord) -> None:
    """Checks that this process has the same config, data and code as process 0, whose record is `first`."""
    found = _differences(first, own, dict.fromkeys(_MAY_DIFFER_BETWEEN_HOSTS, True), "here")
    versions = ({name: each.starts[-1].versions[name] for name in ("code", "jax")} for each in (first, own))
    if found := (*found, *compare(next(versions), next(versions), "versions", "here")):
        raise LbmError(f"The first process has {listed(found)}\nGive every host the same command, code and data.")


def _differences(first: RunRecord, second: RunRecord, ignored: dict[str, Any], where: str = "now") -> tuple[str, ...]:
    ignored = ignored | dict.fromkeys(_HISTORY, True) | {"mappings": {"__all__": SOURCE_MAY_CHANGE}}
    ignored["layout"] = dict.fromkeys(("state_slots", "action_slots", "cameras"), True)  # They follow from the robots.
    ignored["layout"]["embodiments"] = {"__all__": NOT_TRAINED_ON}
    ignored["sources"] = {"__all__": {"source_keys"}}  # The mappings have them too.
    ignored["codec"] = True  # It follows from the model.
    ignored["tuning"] = {"base", "robot"}  # Files may move.
    old, new = (record.model_dump(mode="json", exclude=ignored) for record in (first, second))
    if old.pop("data_digest") != new.pop("data_digest") and old == new:
        return (f"other statistics or instructions than {where}",)
    for values in (old, new):  # So that a source that came or went is listed once.
        for source in values["sources"]:
            source |= {
                "mapping": values["mappings"][source["name"]],
                "data": values["data"][source["name"]],
            }
        del values["mappings"]
        del values["data"]
    return tuple(compare(old, new, "", where))
