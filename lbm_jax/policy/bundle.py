"""The policy folder: everything that inference needs, with nothing rebuilt from built-in files and no pickle."""

import dataclasses
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pydantic
import safetensors.numpy

from lbm_jax.data.datasets.provenance import Recording
from lbm_jax.errors import LbmError, suggest
from lbm_jax.io import atomic, plugins
from lbm_jax.io.schema import Document, Schema, load_json
from lbm_jax.io.upgrades import upgrade_part, upgrade_path
from lbm_jax.model.config import ModelConfig
from lbm_jax.model.encoders import hub
from lbm_jax.model.encoders.choice import ImageEncoderReference
from lbm_jax.model.encoders.text import TextEncoder
from lbm_jax.model.network import Network, make_skeleton
from lbm_jax.model.params import Skeleton, Weights
from lbm_jax.robot.codec import Codec, CodecSettings
from lbm_jax.robot.envelope import Envelope
from lbm_jax.robot.layout import Layout
from lbm_jax.robot.letterbox import Bars
from lbm_jax.robot.statistics import Statistics

POLICY_FOLDER = "policy"  # Its name inside a run.
MANIFEST_FILE = "policy.json"
TEXT_FOLDER = "text_encoder"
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


class Manifest(Document):
    """Holds a policy's `policy.json`: its model, its robots, and how it was trained."""

    format_version: int = 2
    model: ModelConfig
    layout: Layout
    codec: CodecSettings
    text_encoder: TextEncoderReference
    image_encoder: ImageEncoderReference | None = None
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

    @property
    def architecture(self) -> str:
        """Returns a key that is equal for networks that differ only in their weights."""
        parts: Any = {"model": True, "layout": True, "image_encoder": True, "text_encoder": {"features"}}
        return self.model_dump_json(include=parts)

    def skeleton(self) -> Skeleton[Network]:
        """Returns the network without weights. It runs the user's code that `model` names."""
        image = self.image_encoder.spec if self.image_encoder else None
        return make_skeleton(self.model, self.layout, self.text_encoder.features, image)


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


@dataclasses.dataclass(frozen=True)
class Bundle:
    """Holds a policy folder's contents in memory."""

    manifest: Manifest
    codec: Codec
    weights: Weights
    text_folder: Path | None = None  # Where the manifest's contained encoder is.

    def text_encoder(self) -> TextEncoder:
        """Returns the policy's text encoder, from its own copy if it has one."""
        name = self.manifest.text_encoder.name
        revision = self.manifest.text_encoder.revision
        folder = self.text_folder
        files = hub.Pretrained(name, revision, folder, "text") if folder else hub.locate(name, revision)
        return TextEncoder(files, self.manifest.model.text.max_tokens, self.manifest.model.text.fold_case)


def save_bundle(folder: Path, bundle: Bundle) -> None:
    """Writes a policy folder, each file atomically.

    From save to save only the weights and the step change, so one that is cut short still leaves a whole policy.
    """
    if bundle.text_folder and hub.digest(folder / TEXT_FOLDER, "text") != bundle.manifest.text_encoder.contained:
        for name in hub.files(bundle.text_folder, "text"):
            with atomic.replacing(folder / TEXT_FOLDER / name) as scratch:
                shutil.copyfile(bundle.text_folder / name, scratch)
    for file, arrays in ((STATISTICS_FILE, bundle.codec.statistics_arrays()), (WEIGHTS_FILE, bundle.weights)):
        contiguous = {path: np.ascontiguousarray(array) for path, array in arrays.items()}
        atomic.write_bytes(folder / file, safetensors.numpy.save(contiguous))
    atomic.write_json(folder / MANIFEST_FILE, bundle.manifest.model_dump(mode="json"))


def load_bundle(path: Path, code: Code = ()) -> Bundle:
    """Reads a run's or a policy's folder. `code` has the files or modules of the user's classes that it needs."""
    folder = path if (path / MANIFEST_FILE).exists() else path / POLICY_FOLDER
    if not (folder / MANIFEST_FILE).exists():
        raise no_policy(path)
    manifest = load_json(folder / MANIFEST_FILE, Manifest)
    model = manifest.model.with_code(lambda name: _passed(name, code, folder))
    manifest = manifest.model_copy(update={"model": model, "format_version": 2})
    weights = {upgrade_path(path): each for path, each in _load_arrays(folder / WEIGHTS_FILE).items()}
    arrays = _load_arrays(folder / STATISTICS_FILE)
    if misfit := manifest.skeleton().first_misfit(weights):
        if model.code:
            raise LbmError(
                f"{folder} has no '{misfit}' of the shape that your code gives. Pass the code that trained it."
            )
        raise _incomplete(folder / WEIGHTS_FILE, f"has no '{misfit}' of the shape that {MANIFEST_FILE} implies")
    statistics = {}
    for embodiment in manifest.layout.embodiments:
        if (envelope := manifest.envelopes.get(embodiment.name)) and not envelope.fits(embodiment):
            raise _incomplete(folder / MANIFEST_FILE, f"has an envelope that does not fit '{embodiment.name}'")
        state, action = (sum(field.encoded_size for field in part) for part in (embodiment.state, embodiment.action))
        shapes = {"state": (state,), "action": (embodiment.chunk_steps(manifest.codec.horizon), action)}
        for part, shape in shapes.items():
            for key in (f"{embodiment.name}/{part}/centre", f"{embodiment.name}/{part}/half_range"):
                if key not in arrays or arrays[key].shape != shape:
                    raise _incomplete(folder / STATISTICS_FILE, f"has no '{key}' of shape {shape}")
        statistics[embodiment.name] = Statistics.from_arrays(arrays, f"{embodiment.name}/")
    contained = manifest.text_encoder.contained
    if contained and hub.digest(folder / TEXT_FOLDER, "text") != contained:
        raise _incomplete(folder / TEXT_FOLDER, "is missing or damaged")
    codec = Codec(manifest.layout, statistics, manifest.codec)
    return Bundle(manifest, codec, weights, folder / TEXT_FOLDER if contained else None)


def _passed(name: str, code: Code, folder: Path) -> str:
    """Returns the name of a policy's class within the caller's own file. The policy's path to it is never followed."""
    module, _, attribute = name.rpartition(":")
    file = Path(module).name
    given = [os.fspath(each) for each in ([code] if isinstance(code, str | os.PathLike) else code)]
    alike = [each for each in given if Path(each).name in (file, f"{file.rpartition('.')[2]}.py")]
    if not alike:
        raise LbmError(
            f"{folder} needs the class {attribute} of {file}, and a policy never runs code by itself. If you trust "
            f"that code, pass --code {file} with its path, or in Python code=['{file}']."
        )
    names = [plugins.anchored(f"{each}:{attribute}") for each in alike]
    # Of several files with one name, take the one that has the class.
    return next((each for each in names[:-1] if hasattr(plugins.load_module("--code", each), attribute)), names[-1])


def no_policy(place: object) -> LbmError:
    """Returns the error for a `place` that holds no policy."""
    return LbmError(f"{place} has no {MANIFEST_FILE}. Name a policy folder, a run that has saved, or hf://OWNER/NAME.")


def _load_arrays(path: Path) -> dict[str, np.ndarray]:
    try:
        return safetensors.numpy.load_file(path)
    except (OSError, safetensors.SafetensorError):
        raise _incomplete(path, "is missing or damaged") from None


def _incomplete(path: Path, why: str) -> LbmError:
    return LbmError(f"{path} {why}. Copy the whole policy folder again.")
