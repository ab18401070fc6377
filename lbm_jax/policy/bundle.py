"""The policy folder: everything that inference needs, with nothing rebuilt from built-in files and no pickle."""

import dataclasses
from pathlib import Path

import numpy as np
import pydantic
import safetensors.numpy

from lbm_jax.data.provenance import Recording
from lbm_jax.errors import LbmError
from lbm_jax.files import atomic
from lbm_jax.files.documents import Document, Schema, load_json
from lbm_jax.model.config import ModelConfig
from lbm_jax.model.network import Network
from lbm_jax.model.pretrained.image_encoder import ImageEncoderReference
from lbm_jax.model.weights import Skeleton, Weights
from lbm_jax.robot.codec import Codec, CodecSettings
from lbm_jax.robot.layout import Layout
from lbm_jax.robot.statistics import Statistics

POLICY_FOLDER = "policy"  # Its name inside a run.

_MANIFEST, _WEIGHTS, _STATISTICS = "policy.json", "weights.safetensors", "statistics.safetensors"


class TextEncoderReference(Schema):
    name: str
    revision: str
    features: int


class TrainedSource(Schema):
    name: str
    embodiment: str
    probability: float  # At the first step.
    schedule: dict[int, float] = pydantic.Field({})  # The probability from each of these steps on.
    episodes: int
    frames: int
    cameras: tuple[str, ...]
    simulated: Recording | None


class Manifest(Document):
    model: ModelConfig
    layout: Layout
    codec: CodecSettings
    text_encoder: TextEncoderReference
    image_encoder: ImageEncoderReference | None = None
    default_embodiment: str | None
    mixture: str
    sources: tuple[TrainedSource, ...]
    step: pydantic.NonNegativeInt

    def skeleton(self) -> Skeleton[Network]:
        vit = self.image_encoder.vit if self.image_encoder else None
        return Skeleton(lambda rngs: Network(self.model, self.layout, self.text_encoder.features, vit, rngs=rngs))


@dataclasses.dataclass(frozen=True)
class Bundle:
    manifest: Manifest
    codec: Codec
    weights: Weights


def save_bundle(folder: Path, bundle: Bundle) -> None:
    """From save to save only the weights and the step change, so one that is cut short still leaves a whole policy."""
    statistics: dict[str, np.ndarray] = {}
    for name, each in bundle.codec.statistics.items():
        statistics |= each.to_arrays(f"{name}/")
    for file, arrays in ((_STATISTICS, statistics), (_WEIGHTS, bundle.weights)):
        contiguous = {path: np.ascontiguousarray(array) for path, array in arrays.items()}
        atomic.write_bytes(folder / file, safetensors.numpy.save(contiguous))
    atomic.write_json(folder / _MANIFEST, bundle.manifest.model_dump(mode="json"))


def load_bundle(path: Path) -> Bundle:
    """`path` is a run or a policy folder."""
    folder = path if (path / _MANIFEST).exists() else path / POLICY_FOLDER
    if not (folder / _MANIFEST).exists():
        raise LbmError(f"{path} has no {_MANIFEST}. Name a policy folder, or a run that has saved at least once.")
    manifest = load_json(folder / _MANIFEST, Manifest)
    weights, arrays = _load_arrays(folder / _WEIGHTS), _load_arrays(folder / _STATISTICS)
    if misfit := manifest.skeleton().first_misfit(weights):
        raise _incomplete(folder / _WEIGHTS, f"has no '{misfit}' of the shape that {_MANIFEST} implies")
    statistics = {}
    for embodiment in manifest.layout.embodiments:
        state, action = (sum(field.encoded_size for field in part) for part in (embodiment.state, embodiment.action))
        shapes = {"state": (state,), "action": (embodiment.chunk_steps(manifest.codec.horizon), action)}
        for part, shape in shapes.items():
            for key in (f"{embodiment.name}/{part}/centre", f"{embodiment.name}/{part}/half_range"):
                if key not in arrays or arrays[key].shape != shape:
                    raise _incomplete(folder / _STATISTICS, f"has no '{key}' of shape {shape}")
        statistics[embodiment.name] = Statistics.from_arrays(arrays, f"{embodiment.name}/")
    return Bundle(manifest, Codec(manifest.layout, statistics, manifest.codec), weights)


def _load_arrays(path: Path) -> dict[str, np.ndarray]:
    try:
        return safetensors.numpy.load_file(path)
    except (OSError, safetensors.SafetensorError):
        raise _incomplete(path, "is missing or damaged") from None


def _incomplete(path: Path, why: str) -> LbmError:
    return LbmError(f"{path} {why}. Copy the whole policy folder again.")
