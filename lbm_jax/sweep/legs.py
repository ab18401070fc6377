"""A leg is the part of a trial that all of a job's processes do together: one seed's training, up to a step."""

import json
from collections.abc import Mapping

import numpy as np

from lbm_jax.data.frames import Source
from lbm_jax.files import storage
from lbm_jax.files.documents import Schema, load_json
from lbm_jax.files.paths import Location
from lbm_jax.policy.bundle import MANIFEST_FILE, POLICY_FOLDER
from lbm_jax.sweep import folder
from lbm_jax.sweep.plan import Plan
from lbm_jax.sweep.space import Candidate
from lbm_jax.sweep.stage import Stage, dotted
from lbm_jax.sweep.study import TRIALS_FOLDER
from lbm_jax.training import hosts
from lbm_jax.training.config import TrainConfig
from lbm_jax.training.finetuning.request import open_request
from lbm_jax.training.metrics import METRICS_FILE
from lbm_jax.training.record import CONFIG_FILE, RunRecord
from lbm_jax.training.resume import StoredCodec, resumed_config
from lbm_jax.training.run import train
from lbm_jax.training.run_folder import RunFolder
from lbm_jax.training.series import Series

_TUNED = "-tuned-at-"


class Leg(Schema):
    folder_name: str
    candidate: Candidate
    confirming: bool
    seed: int
    until: int


class Legs:
    def __init__(self, plan: Plan, sources: Mapping[str, Source], identity: str) -> None:
        request = plan.request
        self._root = request.run_root / f"sweep-{identity}" if request.run_root else request.workdir / TRIALS_FOLDER
        cameras, space = np.array([len(each.spec.cameras) for each in sources.values()]), plan.space
        room = [space.most_of((cameras >= count).astype(float)) for count in np.unique(cameras)]
        self._plan, self._series = plan, Series([space.base_shares @ space.parts, *room])

    def stage(self, confirming: bool) -> Stage:
        return self._plan.confirmation if confirming else self._plan.search

    def runs(self, leg: Leg) -> list[RunFolder]:
        """Its training, and its fine-tune if there is one. The last has the policy to score."""
        names = [f"seed-{leg.seed}", f"seed-{leg.seed}{_TUNED}{leg.until}"]
        count = 2 if self.stage(leg.confirming).objective.finetune else 1
        return [RunFolder(self._root / leg.folder_name / name) for name in names[:count]]

    def train(self, leg: Leg) -> None:
        plan, stage, (run, *tuned) = self._plan, self.stage(leg.confirming), self.runs(leg)
        mixture = (plan.request.workdir / TRIALS_FOLDER / leg.folder_name / "mixture.yaml").absolute()
        folder.write_mixture(mixture, plan, leg.candidate, f"A trial of the sweep {plan.path.stem}.")
        config = stage.with_keys(leg.candidate.keys | {"mixture": str(mixture), "seed": leg.seed})
        train(config, run.place, plan.access, until=leg.until, series=self._series, precedent=self._precedent(leg))
        if stage.objective.finetune and (robot := plan.robot(stage)):
            hosts.wait_for_all("trained")
            changes = dotted(stage.where / "finetune" / "config", stage.objective.finetune.config) | {"seed": leg.seed}
            config, tuning = open_request(str(robot), str(run.place), tuned[0].place, {}, changes)
            if precedent := self._precedent(leg, tuned=True):
                config = _with_recipe_of(precedent.record, config)
            access = plan.request.access.only(tuning.mixture(config).sources())
            train(config, tuned[0].place, access, tuning=tuning, series=self._series, precedent=precedent)

    def _precedent(self, leg: Leg, tuned: bool = False) -> StoredCodec | None:
        """Finds an earlier run of the leg's stage. Later trials follow it, even if the defaults have changed since."""
        prefix = leg.folder_name.partition("-")[0]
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
    """The model and the mixture stay those of this trial's own policy."""
    recipe = earlier.model_copy(update={"model": config.model, "mixture": config.mixture})
    return resumed_config(config, recipe, CONFIG_FILE)


def realised_shares(run: RunFolder) -> dict[str, float]:
    """Each line of the metrics has those of the steps since the line before."""
    with storage.open_stream(run.place / METRICS_FILE) as file:
        lines = [line for line in map(json.loads, file.read().splitlines()) if "samples_per_second" in line]
    steps, names = (
        np.diff([0, *(line["step"] for line in lines)]),
        [key for key in lines[0] if key.startswith("share/")],
    )
    return {
        key.removeprefix("share/"): float(np.average([line[key] for line in lines], weights=steps)) for key in names
    }
