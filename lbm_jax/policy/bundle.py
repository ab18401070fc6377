"""The policy folder: everything that inference needs, with nothing rebuilt from built-in files and no pickle."""

import dataclasses
import os
import shutil
from pathlib import Path
from typing import Any

from lbm_jax.errors import LbmError
from lbm_jax.io import atomic, plugins
from lbm_jax.io.schema import load_json
from lbm_jax.io.upgrades import upgrade_path
from lbm_jax.model.base import BaseNetwork
from lbm_jax.model.encoders import hub
from lbm_jax.model.encoders.choice import ImageEncoderReference
from lbm_jax.model.encoders.text import TextEncoder
from lbm_jax.model.network import make_skeleton
from lbm_jax.model.params import Skeleton, Weights
from lbm_jax.policy.loading import find_policy
from lbm_jax.policy.manifest import (
    MANIFEST_FILE,
    ONNX_FOLDER,
    STATISTICS_FILE,
    TEXT_FOLDER,
    WEIGHTS_FILE,
    BaseManifest,
    Code,
    incomplete,
    load_arrays,
    load_codec,
    save_arrays,
)
from lbm_jax.robot.codec import Codec


class Manifest(BaseManifest):
    """Holds the `policy.json` of a policy that JAX runs, which also describes any pretrained image encoder."""

    image_encoder: ImageEncoderReference | None = None

    @property
    def architecture(self) -> str:
        """Returns a key that is equal for networks that differ only in their weights."""
        parts: Any = {"model": True, "layout": True, "image_encoder": True, "text_encoder": {"features"}}
        return self.model_dump_json(include=parts)

    def skeleton(self) -> Skeleton[BaseNetwork]:
        """Returns the network without weights. It runs the user's code that `model` names."""
        image = self.image_encoder.spec if self.image_encoder else None
        return make_skeleton(self.model, self.layout, self.text_encoder.features, image)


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
    save_arrays(folder / STATISTICS_FILE, bundle.codec.statistics_arrays())
    save_arrays(folder / WEIGHTS_FILE, bundle.weights)
    atomic.write_json(folder / MANIFEST_FILE, bundle.manifest.model_dump(mode="json"))


def load_bundle(run: str | os.PathLike[str], code: Code = ()) -> Bundle:
    """Reads a run's policy, or a policy. `code` has the files or modules of the user's classes that it needs."""
    folder = find_policy(run)
    if (folder / ONNX_FOLDER).is_dir():
        raise LbmError(f"{run} is an ONNX export, which can only be run. Use OnnxPolicy.load, or name the original.")
    manifest = load_json(folder / MANIFEST_FILE, Manifest)
    model = manifest.model.with_code(lambda name: _passed(name, code, folder))
    manifest = manifest.model_copy(update={"model": model, "format_version": 2})
    weights = {upgrade_path(path): each for path, each in load_arrays(folder / WEIGHTS_FILE).items()}
    if misfit := manifest.skeleton().first_misfit(weights):
        if model.code:
            raise LbmError(
                f"{folder} has no '{misfit}' of the shape that your code gives. Pass the code that trained it."
            )
        raise incomplete(folder / WEIGHTS_FILE, f"has no '{misfit}' of the shape that {MANIFEST_FILE} implies")
    contained = manifest.text_encoder.contained
    if contained and hub.digest(folder / TEXT_FOLDER, "text") != contained:
        raise incomplete(folder / TEXT_FOLDER, "is missing or damaged")
    codec = load_codec(folder, manifest)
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
