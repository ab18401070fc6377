"""Trains a policy further on its demonstrations and its experience together, with the recipe of its own run."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lbm_jax.data.mixture import open_mixture
from lbm_jax.data.mixture_spec import Entry, Node, load_mixture, mixture_around
from lbm_jax.data.sources.access import Access, check_code_is_known
from lbm_jax.data.sources.spec import FinetuneSpec
from lbm_jax.errors import LbmError
from lbm_jax.io.schema import validate
from lbm_jax.policy.bundle import Bundle, load_bundle
from lbm_jax.policy.manifest import Code
from lbm_jax.training.config import TrainConfig, set_key
from lbm_jax.training.finetuning.tuning import Tuning
from lbm_jax.training.resume import resumed_access
from lbm_jax.training.run_record import RunRecord
from lbm_jax.training.train import TrainerCache, train

_LEARNING_RATE_FACTOR = 0.5  # Of the run's own peak.
_RECIPE: dict[str, Any] = {
    "steps": 2000,
    "optimizer.warmup_steps": 50,
    "optimizer.final_factor": 0.0,
    "optimizer.ema_decay": 0.99,
    "save_every": 250,
    "keep_last": 1,
    "keep_every": 0,
    "held_out_batches": 0,  # The rollouts are the test.
    "held_out_errors": False,
    "wandb": "",
    "workers": "auto",
    "fsdp": "auto",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Practice(Tuning):
    """Describes a fine-tune on a given mixture."""

    tree: Node

    def mixture(self, config: TrainConfig) -> Node:
        return self.tree


class Retrainer:
    """Makes each round's candidate. It checks the config and opens the demonstrations at once, before any rollout."""

    def __init__(
        self, record: RunRecord, base: Bundle, access: Access, share: float, overrides: Mapping[str, Any], code: Code
    ) -> None:
        """Takes the run's `record`, its policy, and the demonstrations' `share` of the samples."""
        self._config = _config(record, base, overrides)
        self._spec = _tuning_spec(record)
        self._demonstrations = _demonstrations(record, overrides.get("mixture"))
        # What the run went without is gone already.
        dropped = frozenset(each.path.stem for each in self._demonstrations.walk()) & access.drop
        self._access = resumed_access(dataclasses.replace(access, drop=dropped), record)
        self._share = share
        self._code = code
        self._trainers = TrainerCache()
        today = {each.name: each for each in open_mixture(self._demonstrations, self._access).embodiments}
        for name in {each.embodiment for each in record.sources} & set(base.manifest.embodiments) - today.keys():
            raise LbmError(f"--drop: '{name}' would have no demonstrations, and the policy would forget it. Keep some.")
        # A mixture's sources must agree on a robot, whose limits may have been edited since the run.
        self.embodiments = [today.get(each.name, each) for each in base.manifest.layout.embodiments]

    def train(self, kept: Path, sources: Sequence[Path], workdir: Path, seed: int) -> Bundle:
        """Trains the policy in `kept` with these sources of experience, or resumes that in `workdir`.

        Only the weights change. A policy's own wild moves must not widen its normalisation or its robot's limits.
        """
        base = load_bundle(kept, self._code)
        entries = tuple((Entry(source=str(path)), Node(path)) for path in sources)
        experience = Node(workdir.with_name("experience"), size_exponent=1, entries=entries)
        shares = (self._demonstrations, self._share), (experience, 1 - self._share)
        tree = Node(workdir, entries=tuple((Entry(mixture=str(node.path), weight=each), node) for node, each in shares))
        tuning = _Practice(self._demonstrations.path, self._spec, base, str(kept), keeps_codec=True, tree=tree)
        config = self._config.model_copy(update={"seed": seed})
        trained = train(config, workdir, self._access, tuning=tuning, trainers=self._trainers)
        return dataclasses.replace(base, weights=load_bundle(str(trained), self._code).weights)


def _config(record: RunRecord, base: Bundle, overrides: Mapping[str, Any]) -> TrainConfig:
    for key in overrides:
        if key.partition(".")[0] in ("model", "seed"):
            raise LbmError(f"--config.{key}: practice keeps the run's model, and has --seed. Remove the key.")
    if record.sample_transform and "sample_transform" not in overrides:
        raise LbmError(
            "The run has a sample_transform, and a run's folder never runs code by itself. If you trust that code, "
            f"pass --config.sample_transform={record.sample_transform}."
        )
    values = record.model_dump(include=set(TrainConfig.model_fields)) | {"model": base.manifest.model.model_dump()}
    rate = {"optimizer.learning_rate": _LEARNING_RATE_FACTOR * record.optimizer.learning_rate}
    for key, value in {**_RECIPE, **rate, **overrides}.items():
        set_key(values, key, value, f"--config.{key}: the config")
    return validate("The run's config with the command's keys", TrainConfig, values)


def _tuning_spec(record: RunRecord) -> FinetuneSpec:
    """Returns the choice of weights that the run trained."""
    if not (tuning := record.tuning) or tuning.mode == "scratch":
        return FinetuneSpec()
    rank = {"lora_rank": tuning.lora_rank} if tuning.lora_rank else {}
    return FinetuneSpec.model_validate({"mode": tuning.mode, "freeze": tuning.freeze} | rank)


def _demonstrations(record: RunRecord, moved: str | None) -> Node:
    """Returns the mixture that the run ended with. `moved` is where the user says that its file is now."""
    tuning = record.tuning
    is_alone = tuning and len(record.sources) == 1
    try:
        tree = load_mixture(moved or (tuning.robot if tuning and is_alone else record.mixture))
    except LbmError as error:
        raise LbmError(f"{error} --config.mixture names the file of the run's demonstrations.") from None
    tree = tree.fixed_at(tuning.pretrained_steps if tuning else max(0, record.steps - 1))
    if not moved:
        check_code_is_known(tree.sources().values(), f"pass --config.mixture={tree.path}")
    if tuning and not is_alone:
        check_code_is_known([Path(tuning.robot)], "run `lbm data check` on that file once")
        tree = mixture_around(Path(tuning.robot), tree, 1 - record.sources[0].probability)
    if missing := sorted(record.mappings.keys() - tree.sources().keys()):
        raise LbmError(f"{tree.path} has no source '{missing[0]}', which the run trained on. Put it back.")
    return tree.without(frozenset(tree.sources().keys() - record.mappings.keys())) or tree
