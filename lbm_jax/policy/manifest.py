"""What a policy folder says of its robots and its training. Reading it needs no JAX."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pydantic
import safetensors.numpy

from lbm_jax.data.datasets.provenance import Recording
from lbm_jax.errors import LbmError, NoPolicy, suggest
from lbm_jax.io import atomic
from lbm_jax.io.schema import Document, Schema
from lbm_jax.io.upgrades import upgrade_part
from lbm_jax.model.config import ModelConfig
from lbm_jax.robot.codec import Codec, CodecSettings
from lbm_jax.robot.envelope import Envelope
from lbm_jax.robot.layout import Layout
from lbm_jax.robot.letterbox import Bars
from lbm_jax.robot.statistics import Statistics

POLICY_FOLDER = "policy"  # Its name inside a run.
MANIFEST_FILE = "policy.json"
TEXT_FOLDER = "text_encoder"
ONNX_FOLDER = "onnx"  # An ONNX export has it in place of the weights and the text encoder.
WEIGHTS_FILE = "weights.safetensors"
STATISTICS_FILE = "statistics.safetensors"

Code = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


class TextEncoderReference(Schema):
    """Identifies the frozen text encoder that a policy was trained with."""

    name: str
    revision: str
    features: int
    contained: str | None = None  # The digest of the policy's own copy, if it has one.


class TrainedSource(Schema):
    """Records one source of the mixture that a policy was trained on."""

    name: str
    embodiment: str
    probability: float  # At the first step.
    schedule: dict[int, float] = pydantic.Field({})  # The probability from each of these steps on.
    episodes: int
    frames: int
    cameras: tuple[str, ...]
    simulated: Recording | None
    camera_sets: tuple[
        tuple[str, ...], ...
    ] = ()  # The sets that its frames have, unless every frame has all `cameras`.
    placeholders: tuple[str, ...] = ()  # The cameras whose all-black images training took for absent.
    source_keys: dict[str, Any] = pydantic.Field({})  # Keys whose defaults may change, such as `held_out`.

    def probability_at(self, step: int) -> float:
        """Returns the source's sampling probability at a training step."""
        phases = {0: self.probability} | self.schedule
        return phases[max(start for start in phases if start <= step)]


class TuningReference(Schema):
    """Records how a policy was fine-tuned from another."""

    base: str  # Where the base policy was.
    base_digest: str  # A digest of its weights and statistics. Empty if only its architecture was used.
    robot: str  # The robot's file.
    mode: str
    freeze: tuple[str, ...]
    lora_rank: int | None
    pretrained_steps: int  # On the manifest's mixture, before any fine-tune.


class BaseManifest(Document):
    """Holds what every policy's `policy.json` has: its model's sizes, its robots, and how it was trained."""

    format_version: int = 2
    model: ModelConfig
    layout: Layout
    codec: CodecSettings
    text_encoder: TextEncoderReference
    default_embodiment: str | None
    mixture: str
    sources: tuple[TrainedSource, ...]
    step: pydantic.NonNegativeInt
    tuning: TuningReference | None = None
    inherited: tuple[TrainedSource, ...] = ()  # The sources of the policies that it was fine-tuned from.
    base_embodiments: tuple[str, ...] | None = None  # The robots that `tuning.base` drove. Older policies lack it.
    bars: dict[str, dict[str, Bars]] = pydantic.Field({})  # By embodiment and camera, where training had any.
    envelopes: dict[str, Envelope] = pydantic.Field({})  # By embodiment. Older policies lack them.

    @property
    def embodiments(self) -> list[str]:
        """Lists the robots that it drives: those that its last step trained, and those that a fine-tune left alone.

        The layout may have more, whose heads a later fine-tune can start from.
        """
        driven = {each.embodiment for each in self.sources if each.probability_at(max(0, self.step - 1))}
        if self.tuning and (self.tuning.mode == "head" or self.step == 0):
            driven.update(_last_trained(self.inherited) if self.base_embodiments is None else self.base_embodiments)
        return [name for name in self.layout.names if name in driven]

    def check_drives(self, name: str, where: str = "This policy") -> None:
        """Raises unless the robot is one of `embodiments`. `where` is what the message calls the policy."""
        if name in self.embodiments:
            return
        if name not in self.layout.names:
            raise LbmError(f"{where} has no embodiment '{name}'. {suggest(name, self.embodiments)}")
        cause = f"its weight in the mixture was 0 at step {self.step}. Fine-tune the policy for it"
        if self.tuning:
            cause = (
                f"it was fine-tuned without that robot. Use the policy from before ({self.tuning.base}), or fine-tune "
                "with --mode head or --co-train"
            )
        raise LbmError(f"{where} drives {', '.join(self.embodiments)}, and not '{name}': {cause}.")

    @pydantic.field_validator("model", "codec", mode="before")
    @classmethod
    def _upgrade(cls, stored: Any, info: pydantic.ValidationInfo) -> Any:
        return upgrade_part(stored, str(info.field_name))

    def sources_of(self, embodiment: str) -> list[TrainedSource]:
        """Returns the robot's sources in the last training that sampled it, or else all that name it."""
        own, earlier = (
            [each for each in group if each.embodiment == embodiment] for group in (self.sources, self.inherited)
        )
        drawn = (
            [each for each in group if each.probability or any(each.schedule.values())] for group in (own, earlier)
        )
        return next(filter(None, drawn), own + earlier)


def _last_trained(inherited: tuple[TrainedSource, ...]) -> set[str]:
    """Finds the robots of the last of several trainings. The probabilities of each training's sources add up to 1."""
    names = set()
    total = 0.0
    for source in reversed(inherited):
        total += source.probability
        if total > 1 + 1e-6:
            break
        if [source.probability, *source.schedule.values()][-1]:
            names.add(source.embodiment)
    return names


def load_codec(folder: Path, manifest: BaseManifest) -> Codec:
    """Reads a policy's statistics, and checks that they and its envelopes fit its robots."""
    arrays = load_arrays(folder / STATISTICS_FILE)
    statistics = {}
    for embodiment in manifest.layout.embodiments:
        if (envelope := manifest.envelopes.get(embodiment.name)) and not envelope.fits(embodiment):
            raise incomplete(folder / MANIFEST_FILE, f"has an envelope that does not fit '{embodiment.name}'")
        state, action = (sum(field.encoded_size for field in part) for part in (embodiment.state, embodiment.action))
        shapes = {"state": (state,), "action": (embodiment.chunk_steps(manifest.codec.horizon), action)}
        for part, shape in shapes.items():
            for key in (f"{embodiment.name}/{part}/centre", f"{embodiment.name}/{part}/half_range"):
                if key not in arrays or arrays[key].shape != shape:
                    raise incomplete(folder / STATISTICS_FILE, f"has no '{key}' of shape {shape}")
        statistics[embodiment.name] = Statistics.from_arrays(arrays, f"{embodiment.name}/")
    return Codec(manifest.layout, statistics, manifest.codec)


def no_policy(place: object) -> LbmError:
    """Returns the error for a `place` that holds no policy."""
    return NoPolicy(f"{place} has no {MANIFEST_FILE}. Name a policy folder, a run that has saved, or hf://OWNER/NAME.")


def save_arrays(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """Writes one of a policy's safetensors files, atomically."""
    atomic.write_bytes(path, safetensors.numpy.save({key: np.ascontiguousarray(each) for key, each in arrays.items()}))


def load_arrays(path: Path) -> dict[str, np.ndarray]:
    """Reads one of a policy's safetensors files."""
    try:
        return safetensors.numpy.load_file(path)
    except (OSError, safetensors.SafetensorError):
        raise incomplete(path, "is missing or damaged") from None


def incomplete(path: Path, why: str) -> LbmError:
    """Returns the error for a part of a policy that is missing or damaged."""
    return LbmError(f"{path} {why}. Copy the whole policy folder again.")
