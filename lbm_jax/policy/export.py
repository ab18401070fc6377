"""A copy of a policy that holds its text encoder, and so needs no network and no cache."""

import dataclasses
import os
import shutil
from pathlib import Path
from typing import Any

import safetensors.numpy

from lbm_jax.io import atomic
from lbm_jax.io.schema import read_json
from lbm_jax.model.encoders import hub
from lbm_jax.policy.bundle import Manifest, load_bundle, save_bundle
from lbm_jax.policy.manifest import MANIFEST_FILE, ONNX_FOLDER, STATISTICS_FILE, TEXT_FOLDER, Code, save_arrays
from lbm_jax.policy.onnx.runtime import OnnxPolicy

_UNUSED = "decoder.", "lm_head.", "vision_model.", "visual_projection."  # T5's other half, and the image towers.


def export(run: str, out: Path, code: Code = ()) -> int:
    """Copies a policy into the new folder `out`, and returns the bytes written."""
    out = atomic.new_folder(out)
    bundle = load_bundle(run, code)
    with atomic.creating_folder(out, alone=True, keep=False) as folder:
        _copy_encoder(bundle.text_encoder().pretrained, folder / TEXT_FOLDER)
        contained = {"contained": hub.digest(folder / TEXT_FOLDER, "text")}
        reference = bundle.manifest.text_encoder.model_copy(update=contained)
        manifest = _without_paths(bundle.manifest.model_copy(update={"text_encoder": reference}))
        save_bundle(folder, dataclasses.replace(bundle, manifest=manifest, text_folder=None))
        return _size(folder)


def export_onnx(run: str, out: Path, code: Code = (), *, quantise: bool, euler_steps: int | None = None) -> int:
    """Writes a policy as ONNX into the new folder `out`, and returns the bytes written."""
    from lbm_jax.policy.onnx.writing import write_onnx

    out = atomic.new_folder(out)
    bundle = load_bundle(run, code)
    with atomic.creating_folder(out, alone=True, keep=False) as folder:
        write_onnx(folder / ONNX_FOLDER, bundle, quantise=quantise, euler_steps=euler_steps)
        save_arrays(folder / STATISTICS_FILE, bundle.codec.statistics_arrays())
        manifest = _without_paths(bundle.manifest).model_dump(mode="json", exclude={"image_encoder"})
        atomic.write_json(folder / MANIFEST_FILE, manifest)
        exported = OnnxPolicy.load(folder, providers=["CPUExecutionProvider"])
        name = exported.embodiments[0]  # A graph that does not run should fail here, and not on the robot.
        exported.accepting_any_state().infer(exported.example_observation(name), name)
        return _size(folder)


def _size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def _without_paths(manifest: Manifest) -> Manifest:
    """Cuts each path down to its last part. Names that are built in or of the hub stay."""
    values = manifest.model_dump(mode="json")
    values["model"] = manifest.model.with_code(os.path.basename).model_dump(mode="json")
    values["mixture"] = Path(manifest.mixture).name
    for role in ("text", "image"):
        reference = values[f"{role}_encoder"]
        if reference and os.path.isabs(reference["name"]):
            # A bare name would be looked for on the hub.
            reference["name"] = values["model"][role]["encoder"] = f"./{Path(reference['name']).name}"
    if tuning := values["tuning"]:
        tuning["robot"] = Path(tuning["robot"]).name
        tuning["base"] = tuning["base"] if tuning["base"].startswith("hf://") else Path(tuning["base"]).name
    for embodiment in values["layout"]["embodiments"]:
        embodiment["gymnasium"] = None  # Its arguments may be paths, and an evaluation reads it from --robot.
    return Manifest.model_validate(values)


def _copy_encoder(encoder: hub.Pretrained, folder: Path) -> None:
    folder.mkdir()
    names = set(hub.files(encoder.folder, "text"))
    for name in names - {hub.WEIGHTS_FILE}:
        if name.endswith("config.json"):
            atomic.write_json(folder / name, _without_origin(read_json(encoder.folder / name)))
        else:
            shutil.copyfile(encoder.folder / name, folder / name)
    if hub.WEIGHTS_FILE not in names:
        return
    with hub.reading(encoder), safetensors.safe_open(encoder.folder / hub.WEIGHTS_FILE, "numpy") as file:
        weights = {name: file.get_tensor(name) for name in file.keys() if not name.startswith(_UNUSED)}  # noqa: SIM118
    atomic.write_bytes(folder / hub.WEIGHTS_FILE, safetensors.numpy.save(weights))


def _without_origin(settings: dict[str, Any]) -> dict[str, Any]:
    """Drops the keys in which transformers notes where it had loaded a model's files from."""
    return {
        key: _without_origin(value) if isinstance(value, dict) else value
        for key, value in settings.items()
        if not key.endswith(("name_or_path", "_file"))
    }
