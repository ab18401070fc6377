"""How training treats each weight: one ordered list of path patterns, in which a later rule overrides an earlier."""

import dataclasses
import fnmatch
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from lbm_jax.errors import LbmError, suggest
from lbm_jax.io.upgrades import released_path
from lbm_jax.model.base import BaseNetwork
from lbm_jax.model.layers.fsdp import Split
from lbm_jax.model.params import KERNELS, Skeleton, Weights
from lbm_jax.training.config import TrainConfig


class Rule(NamedTuple):
    """Applies to the weights whose path, or a group above it, matches `pattern`. None leaves a setting as it is."""

    pattern: str
    frozen: bool | None = None
    learning_rate_factor: float | None = None
    decay: bool | None = None  # Muon updates the kernels that decay, and under it nothing else decays.
    lora_rank: int | None = None  # The matrix is frozen, and a trained update of this rank is added to it.
    rows: tuple[int, ...] | None = None  # Only these rows are trained.


_UNMATCHED = Rule("*", frozen=False, learning_rate_factor=1.0, decay=False, lora_rank=0, rows=())


@dataclasses.dataclass(frozen=True)
class ParameterRules:
    """Holds each weight's combined rule. Frozen weights stay out of the optimizer and the checkpoints."""

    by_path: Mapping[str, Rule]

    @classmethod
    def of(cls, skeleton: Skeleton[BaseNetwork], config: TrainConfig, tuning: Sequence[Rule] = ()) -> "ParameterRules":
        """Applies the built-in rules, then those of `optimizer.rules`, those of a fine-tune, and `freeze_encoder`.

        The width's factor multiplies whichever learning rate factor those give.
        """
        # The heads do not decay, since that would move the weights of robots that a batch does not hold.
        rules = [Rule(KERNELS, decay=True)]
        encoder = skeleton.module.image_encoder
        if config.model.image.checkpoint and config.model.image.pretrained:
            rules.append(Rule(encoder.scope, learning_rate_factor=config.optimizer.encoder_factor))
        for own in config.optimizer.rules:
            check_pattern("optimizer.rules", own.pattern, skeleton.shapes)
            rules.append(Rule(**dict(own)))
        by_path = dict.fromkeys(skeleton.shapes, _UNMATCHED)
        for rule in (*rules, *tuning, *[Rule(encoder.scope, frozen=True)] * config.freezes_encoder):
            settings: dict[str, Any] = {key: value for key, value in rule._asdict().items() if value is not None}
            for path in matching(rule.pattern, by_path):
                by_path[path] = by_path[path]._replace(**settings)
        for group in skeleton.module.WIDE_INPUTS:
            for path in fnmatch.filter(matching(group, by_path), KERNELS):
                factor = config.width_factor(skeleton.module.config.width) * (by_path[path].learning_rate_factor or 0.0)
                by_path[path] = by_path[path]._replace(learning_rate_factor=factor)
        return cls(by_path)

    def learning_rate_factor(self, path: str) -> float:
        """Returns a trained array's learning rate factor. LoRA's factors use that of their matrix."""
        return (self.by_path.get(path) or self.by_path[path.rpartition("/")[0]]).learning_rate_factor or 0.0

    def decays(self, path: str) -> bool:
        """Tells whether a trained array decays. LoRA's factors do not."""
        return bool(self.by_path.get(path, _UNMATCHED).decay)

    def frozen(self, weights: Weights) -> Weights:
        """Returns the arrays that are not trained whole: those that are frozen, or trained by rows or through LoRA."""
        kept = {path for path, rule in self.by_path.items() if rule.frozen or rule.rows or rule.lora_rank}
        return {path: each for path, each in weights.items() if path in kept}

    def trained(self, weights: Weights, seed: int) -> Weights:
        """Returns the arrays that the optimizer starts from, with new LoRA factors. `join` inverts it."""
        trained = {}
        adapted = 0
        for path, rule in self.by_path.items():
            if rule.frozen:
                continue
            if rule.lora_rank:
                *layers, inputs, outputs = weights[path].shape
                rank = min(rule.lora_rank, inputs, outputs)
                key = jax.random.fold_in(jax.random.key(seed), adapted)
                adapted += 1
                trained[f"{path}/down"] = jax.random.normal(key, (*layers, inputs, rank)) * inputs**-0.5
                trained[f"{path}/up"] = jnp.zeros((*layers, rank, outputs))
            else:
                trained[path] = weights[path][np.array(rule.rows)] if rule.rows else weights[path]
        return trained

    def join(self, trained: Weights, frozen: Weights) -> Weights:
        """Returns the network's own weights, with the trained rows and LoRA's updates merged into them."""
        weights = frozen | trained
        for path, rule in self.by_path.items():
            if rule.lora_rank and not rule.frozen:
                base = frozen[path]
                down = weights.pop(f"{path}/down")
                up = weights.pop(f"{path}/up")
                weights[path] = base.plus_product(down, up) if isinstance(base, Split) else base + down @ up
            elif rule.rows and not rule.frozen:
                weights[path] = frozen[path].at[np.array(rule.rows)].set(trained[path])
        return weights


def matching(pattern: str, paths: Collection[str]) -> list[str]:
    """Lists the weights that a pattern names, alone or as a group. Stored files may use a weight's earlier name."""
    return [
        path
        for path in paths
        if any(fnmatch.fnmatchcase(f"{name}/", f"{pattern}/*") for name in (path, released_path(path)))
    ]


def check_pattern(where: object, pattern: str, paths: Collection[str]) -> None:
    """Raises `LbmError` if the pattern matches no weight."""
    if not matching(pattern, paths):
        groups = sorted({path.partition("/")[0] for path in paths})
        within = matching(pattern.partition("/")[0], paths)
        remedy = suggest(pattern, within) if within else f"This policy's groups are: {', '.join(groups)}."
        raise LbmError(f"{where}: '{pattern}' matches no weight. {remedy}")
