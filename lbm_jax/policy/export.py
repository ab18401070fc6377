"""A copy of a policy that holds its text encoder, and so needs no network and no cache."""

import dataclasses
import shutil
from pathlib import Path

import safetensors.numpy

from lbm_jax.files import atomic
from lbm_jax.model.pretrained import checkpoint, hub
from lbm_jax.policy.bundle import TEXT_FOLDER, save_bundle
from lbm_jax.policy.fetching import open_bundle

_UNUSED = "decoder.", "lm_head.", "vision_model.", "visual_projection."  # T5's other half, and the image towers.


def export(run: str, out: Path) -> int:
    """Returns the bytes written."""
    out, bundle = atomic.new_folder(out), open_bundle(run)
    with atomic.creating_folder(out) as folder:
        _copy_encoder(bundle.text_encoder().pretrained, folder / TEXT_FOLDER)
        contained = {"contained": hub.digest(folder / TEXT_FOLDER, "text")}
        reference = bundle.manifest.text_encoder.model_copy(update=contained)
        manifest = bundle.manifest.model_copy(update={"text_encoder": reference})
        save_bundle(folder, dataclasses.replace(bundle, manifest=manifest, text_folder=None))
        return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def _copy_encoder(encoder: hub.Pretrained, folder: Path) -> None:
    folder.mkdir()
    for name in set(hub.files(encoder.folder, "text")) - {hub.WEIGHTS_FILE}:
        shutil.copyfile(encoder.folder / name, folder / name)
    with checkpoint.reading(encoder), safetensors.safe_open(encoder.folder / hub.WEIGHTS_FILE, "numpy") as file:
        weights = {name: file.get_tensor(name) for name in file.keys() if not name.startswith(_UNUSED)}  # noqa: SIM118
    atomic.write_bytes(folder / hub.WEIGHTS_FILE, safetensors.numpy.save(weights))
