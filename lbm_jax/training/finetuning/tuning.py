"""What a fine-tune adds to a training run: a policy to start from, a robot, and a choice of weights to change."""

import dataclasses
import fnmatch
import hashlib
from collections.abc import Collection
from pathlib import Path

from lbm_jax.data.mixture_spec import Node, load_mixture, mixture_around
from lbm_jax.data.sources.spec import FinetuneSpec
from lbm_jax.errors import LbmError, suggest
from lbm_jax.model import transfer
from lbm_jax.policy.bundle import Bundle, Manifest, TuningReference
from lbm_jax.training.config import TrainConfig
from lbm_jax.training.partition import Partition

START_FOLDER = "starting_policy"  # A run's own copy, since the original may move, or go on training.


@dataclasses.dataclass(frozen=True)
class Tuning:
    robot: Path
    spec: FinetuneSpec
    base: Bundle
    address: str  # The base's.
    scratch: bool = False

    @property
    def start(self) -> Bundle | None:
        return None if self.scratch else self.base

    @property
    def _pretrained_steps(self) -> int:
        manifest = self.base.manifest
        return manifest.tuning.pretrained_steps if manifest.tuning else manifest.step

    def mixture(self, config: TrainConfig) -> Node:
        """The robot's source comes first. A pretraining mixture goes on with the weights that it ended with."""
        if not self.spec.co_train:
            return mixture_around(self.robot)
        try:
            pretraining = load_mixture(config.mixture).fixed_at(self._pretrained_steps)
        except LbmError as error:
            raise LbmError(f"co_train: {error} --config.mixture names the mixture to train with.") from None
        return mixture_around(self.robot, pretraining, self.spec.co_train)

    def describe(self, trained: Manifest) -> Manifest:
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

    def partition(self, manifest: Manifest) -> Partition:
        shapes = manifest.skeleton().shapes
        spec = self.spec
        frozen = {path for pattern in spec.freeze for path in matching(pattern, shapes)}
        free = [path for path in shapes if path not in frozen]
        if spec.mode == "full":
            partition = Partition(frozenset(frozen))
        else:
            own = transfer.own_rows(manifest.layout, manifest.sources[0].embodiment)
            if added := range(self.base.manifest.model.history, manifest.model.history):
                own["ages"] = tuple(added)
            rows = {path: own[path] for path in free if path in own}
            adapted = [path for path in free if spec.mode == "lora" and path.endswith("/kernel")]
            ranks = {path: min(spec.lora_rank, *shapes[path][-2:]) for path in adapted}
            partition = Partition(frozenset(shapes) - {*rows, *ranks}, rows, ranks)
        if len(partition.fixed) == len(shapes):
            if not frozen:
                raise LbmError(f"{self.robot}: mode: the policy has no weights for this robot alone. Use lora or full.")
            raise LbmError(f"{self.robot}: freeze: no weight is left to train in mode '{spec.mode}'. Freeze fewer.")
        return partition


def matching(pattern: str, paths: Collection[str]) -> list[str]:
    """A pattern names weights, or a group of them."""
    return [path for path in paths if any(fnmatch.fnmatchcase(path, each) for each in (pattern, f"{pattern}/*"))]


def check_pattern(where: object, pattern: str, paths: Collection[str]) -> None:
    if not matching(pattern, paths):
        groups = sorted({path.partition("/")[0] for path in paths})
        within = matching(pattern.partition("/")[0], paths)
        remedy = suggest(pattern, within) if within else f"This policy's groups are: {', '.join(groups)}."
        raise LbmError(f"{where}: '{pattern}' matches no weight. {remedy}")


def _digest(bundle: Bundle) -> str:
    digest = hashlib.sha256()
    arrays = bundle.weights | bundle.codec.statistics_arrays()
    for path in sorted(arrays):
        digest.update(arrays[path].tobytes())
    return digest.hexdigest()[:16]
