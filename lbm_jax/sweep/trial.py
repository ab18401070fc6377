"""A segment is the part of a trial that all of a job's processes do together: one seed's training, up to a step."""

import json
from collections.abc import Mapping

import numpy as np

from lbm_jax.data.sources.source import Source
from lbm_jax.io import storage
from lbm_jax.io.schema import Schema, load_json
from lbm_jax.io.storage import Location
from lbm_jax.policy.manifest import MANIFEST_FILE, POLICY_FOLDER
from lbm_jax.runtime import distributed
from lbm_jax.sweep import folder
from lbm_jax.sweep.plan import Plan
from lbm_jax.sweep.space import Candidate
from lbm_jax.sweep.stage import Stage, dotted
from lbm_jax.sweep.study import TRIALS_FOLDER
from lbm_jax.training.config import TrainConfig
from lbm_jax.training.finetuning.request import open_request
from lbm_jax.training.logs import METRICS_FILE
from lbm_jax.training.resume import StoredCodec, resumed_config
from lbm_jax.training.run_folder import RunFolder
from lbm_jax.training.run_record import CONFIG_FILE, RunRecord
from lbm_jax.training.train import TrainerCache, train

_TUNED = "-tuned-at-"


class Segment(Schema):
    """Describes one seed of a trial, to be trained up to the step `until`."""

    folder_name: str
    candidate: Candidate
    confirming: bool
    seed: int
    until: int


class SegmentTrainer:
    """Trains segments, and reuses trainers between them. `identity` is the sweep's id."""

    def __init__(self, plan: Plan, sources: Mapping[str, Source], identity: str) -> None:
        request = plan.request
        self._root = request.run_root / f"sweep-{identity}" if request.run_root else request.workdir / TRIALS_FOLDER
        cameras = np.array([len(each.spec.cameras) for each in sources.values()])
        space = plan.space
        widest = [space.most_of((cameras >= count).astype(float)) for count in np.unique(cameras)]
        self._plan = plan
        self._trainers = TrainerCache([space.base_shares @ space.parts, *widest])

    def stage(self, confirming: bool) -> Stage:
        """Returns the confirmation's stage or the search's."""
        return self._plan.confirmation if confirming else self._plan.search

    def runs(self, segment: Segment) -> list[RunFolder]:
        """Returns the segment's training run, and its fine-tune if there is one. The last has the policy to score."""
        names = [f"seed-{segment.seed}", f"seed-{segment.seed}{_TUNED}{segment.until}"]
        count = 2 if self.stage(segment.confirming).objective.finetune else 1
        return [RunFolder(self._root / segment.folder_name / name) for name in names[:count]]

    def code(self, segment: Segment) -> list[str]:
        """Lists the user's files that the segment's config names."""
        config = self.stage(segment.confirming).with_keys(segment.candidate.keys)
        return [name.rpartition(":")[0] for name in config.model.code.values()]

    def train(self, segment: Segment) -> None:
        """Trains a segment up to its step, and then fine-tunes it if the objective asks for that."""
        plan = self._plan
        stage = self.stage(segment.confirming)
        (run, *tuned) = self.runs(segment)
        mixture = (plan.request.workdir / TRIALS_FOLDER / segment.folder_name / "mixture.yaml").absolute()
        folder.write_mixture(mixture, plan, segment.candidate, f"A trial of the sweep {plan.path.stem}.")
        config = stage.with_keys(segment.candidate.keys | {"mixture": str(mixture), "seed": segment.seed})
        train(
            config,
            run.place,
            plan.access,
            until=segment.until,
            trainers=self._trainers,
            precedent=self._precedent(segment),
        )
        if stage.objective.finetune and (robot := plan.robot(stage)):
            distributed.wait_for_all("trained")
            changes = dotted(stage.where / "finetune" / "config", stage.objective.finetune.config) | {
                "seed": segment.seed
            }
            config, tuning = open_request(
                str(robot), str(run.place), tuned[0].place, {}, changes, code=self.code(segment)
            )
            if precedent := self._precedent(segment, tuned=True):
                config = _with_recipe_of(precedent.record, config)
            access = plan.request.access.only(tuning.mixture(config).sources())
            train(config, tuned[0].place, access, tuning=tuning, trainers=self._trainers, precedent=precedent)

    def _precedent(self, segment: Segment, tuned: bool = False) -> StoredCodec | None:
        """Finds an earlier run of the segment's stage. Later trials follow it, even if defaults have changed."""
        prefix = segment.folder_name.partition("-")[0]
        for trial in (name for name in _folders(self._root) if name.startswith(f"{prefix}-")):
            for name in _folders(self._root / trial):
                run = RunFolder(self._root / trial / name)
                if (_TUNED in name) == tuned and run.has(f"{POLICY_FOLDER}/{MANIFEST_FILE}"):
                    return StoredCodec.read(run, load_json(run.place / CONFIG_FILE, RunRecord))
        return None


def _folders(place: Location) -> list[str]:
    listing = storage.list_folder(place)
    return sorted(listing.folders) if listing else []


def _with_recipe_of(earlier: RunRecord, config: TrainConfig) -> TrainConfig:
    """Returns `config` with an earlier run's recipe, but with this trial's own model and mixture."""
    recipe = earlier.model_copy(update={"model": config.model, "mixture": config.mixture})
    return resumed_config(config, recipe, CONFIG_FILE)


def realised_shares(run: RunFolder) -> dict[str, float]:
    """Returns each source's share of the samples that a run really drew.

    Each line of the metrics has the shares of the steps since the line before.
    """
    with storage.open_stream(run.place / METRICS_FILE) as file:
        lines = [line for line in map(json.loads, file.read().splitlines()) if "samples_per_second" in line]
    steps = np.diff([0, *(line["step"] for line in lines)])
    names = [key for key in lines[0] if key.startswith("share/")]
    return {
        key.removeprefix("share/"): float(np.average([line[key] for line in lines], weights=steps)) for key in names
    }
