"""Finds a pretrained model's files, in a folder or on the Hugging Face hub."""

import dataclasses
import hashlib
import os
from pathlib import Path
from typing import Literal

from lbm_jax.errors import LbmError
from lbm_jax.files.paths import local_path

Role = Literal["text", "image"]

WEIGHTS_FILE, PREPROCESSOR_FILE = "model.safetensors", "preprocessor_config.json"
_TOKENIZER, _TOKENIZER_CONFIG, _SENTENCEPIECE = "tokenizer.json", "tokenizer_config.json", "spiece.model"


@dataclasses.dataclass(frozen=True)
class Pretrained:
    name: str  # A hub repository, or an absolute folder.
    revision: str  # The hub's commit, or a digest of the folder's files.
    folder: Path
    role: Role

    @property
    def is_timm(self) -> bool:
        return _is_timm(self.folder)


def _is_timm(folder: Path) -> bool:
    """Tells whether timm saved the checkpoint. Its config.json then also holds the preprocessing."""
    config = folder / "config.json"
    return config.is_file() and b'"pretrained_cfg"' in config.read_bytes()


def locate(name: str, revision: str | None = None, role: Role = "text", *, download: bool = True) -> Pretrained:
    """A copy in the hub's cache is used without touching the network."""
    key = f"model.{role}.encoder"
    folder = local_path(name, f"{key}: ")
    if folder.is_dir():
        if missing := _missing(folder, role):
            raise LbmError(f"{key}: {folder} has no {missing}. It needs {', '.join(files(folder, role))}.")
        found = Pretrained(str(folder.resolve()), digest(folder, role) or "", folder, role)
        if revision and found.revision != revision:
            raise LbmError(f"The {role} encoder in {folder} is not the one that was trained with. Restore its files.")
        return found
    if not is_repository_name(name):
        raise LbmError(f"{key}: there is no folder {folder}. Name one, or a hub model as OWNER/NAME.")
    if not (cached := _cached(name, revision, role)) and not download:
        raise LbmError(f"{key}: '{name}' is not on this machine. Run `hf download {name}` first, or name a folder.")
    folder = cached or _download(name, revision, role)
    return Pretrained(name, folder.name, folder, role)


def is_repository_name(name: str) -> bool:
    """Call it before any other use of the hub's library, which reads its settings when it is first imported."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import errors, utils

    try:
        utils.validate_repo_id(name)
    except errors.HFValidationError:
        return False
    return True


def files(folder: Path, role: Role) -> tuple[str, ...]:
    """Saved policies hold a digest of these, in this order."""
    if role == "image":
        return ("config.json", WEIGHTS_FILE) if _is_timm(folder) else ("config.json", PREPROCESSOR_FILE, WEIGHTS_FILE)
    settings = folder / _TOKENIZER_CONFIG
    is_sentencepiece = settings.is_file() and b'"SiglipTokenizer"' in settings.read_bytes()
    return "config.json", _SENTENCEPIECE if is_sentencepiece else _TOKENIZER, _TOKENIZER_CONFIG, WEIGHTS_FILE


def _missing(folder: Path, role: Role) -> str | None:
    return next((name for name in files(folder, role) if not (folder / name).is_file()), None)


def digest(folder: Path, role: Role) -> str | None:
    """None if a file is missing."""
    if _missing(folder, role):
        return None
    whole = hashlib.sha256()
    for name in files(folder, role):
        with (folder / name).open("rb") as file:
            whole.update(hashlib.file_digest(file, "sha256").digest())
    return whole.hexdigest()[:40]


def _cached(name: str, revision: str | None, role: Role) -> Path | None:
    import huggingface_hub

    path = huggingface_hub.try_to_load_from_cache(name, "config.json", revision=revision)
    return Path(path).parent if isinstance(path, str) and not _missing(Path(path).parent, role) else None


def _download(name: str, revision: str | None, role: Role) -> Path:
    import huggingface_hub

    own = [PREPROCESSOR_FILE] if role == "image" else [_TOKENIZER, _TOKENIZER_CONFIG, _SENTENCEPIECE]
    wanted = ["config.json", WEIGHTS_FILE, *own]
    try:
        folder = Path(huggingface_hub.snapshot_download(name, revision=revision, allow_patterns=wanted))
    except Exception as error:  # The hub's errors, its HTTP library's and the system's share no base class.
        problem = type(error).__name__
    else:
        if not (missing := _missing(folder, role)):
            return folder
        problem = f"no {missing}"
    raise LbmError(
        f"model.{role}.encoder: cannot get '{name}' from {huggingface_hub.constants.ENDPOINT} ({problem}). Check the "
        f"name and the connection. Or run `hf download {name}` where the hub can be reached, and copy the result: "
        f"into this machine's hub cache, or into a folder that you train with as --config.model.{role}.encoder=FOLDER."
    )
