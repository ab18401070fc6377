"""Finds a pretrained model's files, in a folder or on the Hugging Face hub."""

import dataclasses
import hashlib
import os
from pathlib import Path

from lbm_jax.errors import LbmError
from lbm_jax.files.paths import local_path

WEIGHTS_FILE = "model.safetensors"
_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json", WEIGHTS_FILE)


@dataclasses.dataclass(frozen=True)
class Pretrained:
    name: str  # A hub repository, or an absolute folder.
    revision: str  # The hub's commit, or a digest of the folder's files.
    folder: Path


def locate(name: str, revision: str | None = None) -> Pretrained:
    """A copy in the hub's cache is used without touching the network."""
    folder = local_path(name, "model.text.encoder: ")
    if folder.is_dir():
        found = Pretrained(str(folder.resolve()), _digest(folder), folder)
        if revision and found.revision != revision:
            raise LbmError(f"The text encoder in {folder} is not the one that was trained with. Restore its files.")
        return found
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # Read when the hub's library is first imported.
    if not _is_repository_name(name):
        raise LbmError(f"model.text.encoder: there is no folder {folder}. Name one, or a hub model as OWNER/NAME.")
    folder = _cached(name, revision) or _download(name, revision)
    return Pretrained(name, folder.name, folder)


def _is_repository_name(name: str) -> bool:
    from huggingface_hub import errors, utils

    try:
        utils.validate_repo_id(name)
    except errors.HFValidationError:
        return False
    return True


def _digest(folder: Path) -> str:
    digest = hashlib.sha256()
    for name in _FILES:
        if not (folder / name).is_file():
            raise LbmError(f"model.text.encoder: {folder} has no {name}. It needs {', '.join(_FILES)}.")
        with (folder / name).open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:40]


def _cached(name: str, revision: str | None) -> Path | None:
    import huggingface_hub

    paths = [huggingface_hub.try_to_load_from_cache(name, file, revision=revision) for file in _FILES]
    return Path(str(paths[0])).parent if all(isinstance(path, str) for path in paths) else None


def _download(name: str, revision: str | None) -> Path:
    import huggingface_hub

    try:
        folder = Path(huggingface_hub.snapshot_download(name, revision=revision, allow_patterns=list(_FILES)))
    except Exception as error:  # The hub's errors, its HTTP library's and the system's share no base class.
        problem = type(error).__name__
    else:
        if not (missing := [file for file in _FILES if not (folder / file).is_file()]):
            return folder
        problem = f"no {missing[0]}"
    raise LbmError(
        f"model.text.encoder: cannot get '{name}' from {huggingface_hub.constants.ENDPOINT} ({problem}). Check the "
        f"name and the connection. Or run `hf download {name}` where the hub can be reached, and copy the result: "
        "into this machine's hub cache, or into a folder that you train with as --config.model.text.encoder=FOLDER."
    )
