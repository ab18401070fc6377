"""What a fine-tune adds to a training run: a policy to start from, a robot, and a choice of weights to change."""

import dataclasses
import hashlib
from pathlib import Path

from lbm_jax.data.mixture_spec import Node, load_mixture, mixture_around
from lbm_jax.data.sources.access import check_code_is_known
from lbm_jax.data.sources.spec import FinetuneSpec
from lbm_jax.errors import LbmError
from lbm_jax.io.upgrades import released_path
from lbm_jax.model import transfer
from lbm_jax.model.base import BaseNetwork
from lbm_jax.model.params import KERNELS
from lbm_jax.policy.bundle import Bundle, Manifest
from lbm_jax.policy.manifest import TuningReference
from lbm_jax.training.config import TrainConfig
from lbm_jax.training.parameter_rules import ParameterRules, Rule

START_FOLDER = "starting_policy"  # A run's own copy, since the original may move, or go on training.


@dataclasses.dataclass(frozen=True)
class Tuning:
    """Describes a fine-tune: the robot's file, the base policy, and which weights are trained."""

    robot: Path
    spec: FinetuneSpec
    base: Bundle
    address: str  # Where the base policy is.
    scratch: bool = False
    keeps_codec: bool = False  # The new data does not extend the base's normalisation.

    @property
    def start(self) -> Bundle | None:
        """Returns the policy whose weights training starts from, or None when training from scratch."""
        return None if self.scratch else self.base

    @property
    def _pretrained_steps(self) -> int:
        manifest = self.base.manifest
        return manifest.tuning.pretrained_steps if manifest.tuning else manifest.step

    def mixture(self, config: TrainConfig) -> Node:
        """Returns the mixture to train on, with the robot's source first.

        In co-training, the pretraining mixture keeps the sampling weights that it ended with.
        """
        if not self.spec.co_train:
            return mixture_around(self.robot)
        if not config.mixture:
            raise LbmError(f"co_train: {self.address} names no mixture. Give one with --config.mixture.")
        try:
            pretraining = load_mixture(config.mixture).fixed_at(self._pretrained_steps)
        except LbmError as error:
            raise LbmError(f"co_train: {error} --config.mixture names the mixture to train with.") from None
        if "mixture" not in config.model_fields_set:
            check_code_is_known(pretraining.sources().values(), f"pass --config.mixture={config.mixture}")
        return mixture_around(self.robot, pretraining, self.spec.co_train)

    def describe(self, trained: Manifest) -> Manifest:
        """Returns the manifest `trained`, with the fine-tune's origin and what it inherits from the base policy."""
        before = self.base.manifest
        spec = self.spec
        reference = TuningReference(
            base=self.address,
            base_digest=_digest(self.start) if self.start else "",
            robot=str(self.robot.absolute()),
            mode="scratch" if self.scratch else spec.mode,
            freeze=spec.freeze,
            lora_rank=spec.lora_rank if spec.mode == "lora" else None,
            pretrained_steps=self._pretrained_steps if self.start else 0,
        )
        # With another image size or history, the same weights give the other robots other actions.
        same_inputs = self.start and trained.codec == before.codec
        earlier = before.envelopes if self.start else {}
        widened = {name: each.merged(earlier[name]) for name, each in trained.envelopes.items() if name in earlier}
        return trained.model_copy(
            update={
                "envelopes": earlier | trained.envelopes | widened,
                "text_encoder": before.text_encoder,
                "default_embodiment": trained.sources[0].embodiment,
                "tuning": reference,
                "inherited": () if self.scratch else before.inherited + before.sources,
                "base_embodiments": tuple(before.embodiments) if same_inputs else (),
                "bars": ({} if self.scratch else before.bars) | trained.bars,
            }
        )

    def rules(self, manifest: Manifest) -> list[Rule]:
        """Returns the parameter rules of the mode, and then those of `freeze`."""
        spec = self.spec
        rules = []
        if spec.mode != "full":
            own = transfer.own_rows(manifest.layout, manifest.sources[0].embodiment)
            if added := range(self.base.manifest.model.history, manifest.model.history):
                own[BaseNetwork.AGES] = tuple(added)
            rules = [Rule("*", frozen=True), *(Rule(path, frozen=False, rows=rows) for path, rows in own.items())]
        if spec.mode == "lora":
            rules.append(Rule(KERNELS, frozen=False, lora_rank=spec.lora_rank))
        return rules + [Rule(pattern, frozen=True) for pattern in spec.freeze]

    def check_trains(self, rules: ParameterRules) -> None:
        """Raises `LbmError` if the rules leave no weight to train."""
        if all(rule.frozen for rule in rules.by_path.values()):
            if not self.spec.freeze:
                raise LbmError(f"{self.robot}: mode: the policy has no weights for this robot alone. Use lora or full.")
            mode = self.spec.mode
            raise LbmError(f"{self.robot}: freeze: no weight is left to train in mode '{mode}'. Freeze fewer.")


def _digest(bundle: Bundle) -> str:
    digest = hashlib.sha256()
    arrays = bundle.weights | bundle.codec.statistics_arrays()
    for path in sorted(arrays, key=released_path):  # Stored runs hold the digest in this order.
        digest.update(arrays[path].tobytes())
    return digest.hexdigest()[:16]
