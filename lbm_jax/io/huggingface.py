"""Repositories of the Hugging Face hub, named as `hf://OWNER/NAME` or `hf://datasets/OWNER/NAME`."""

import functools
import os
import re
from pathlib import Path

from lbm_jax.errors import LbmError


def is_repository_name(name: str) -> bool:
    """Returns whether `name` is a valid name for a hub repository, and turns the hub's telemetry off by default.

    Call it before any other use of the hub's library, which reads its settings when it is first imported.
    """
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import errors, utils

    try:
        utils.validate_repo_id(name)
    except errors.HFValidationError:
        return False
    return True


def download(address: str, kind: str, patterns: tuple[str, ...] | None = None) -> Path:
    """Returns the repository's folder in the hub's cache. Where the hub is out of reach, that is an earlier download.

    `kind` is "model" or "dataset". The address may end in `@REVISION`. `patterns` choose the files.
    """
    prefix = "hf://datasets/" if kind == "dataset" else "hf://"
    name, _, revision = address.removeprefix(prefix).rstrip("/").partition("@")
    if not is_repository_name(name):
        raise LbmError(f"{address} is no repository of the hub. Give {prefix}OWNER/NAME, or that with @REVISION.")
    import huggingface_hub

    # One command asks for its dataset several times, and must get the same version each time.
    fetch = _snapshot if kind == "dataset" else _snapshot.__wrapped__
    try:
        return fetch(name, kind, revision or None, patterns)
    except Exception as error:  # The hub's errors, its HTTP library's and the system's share no base class.
        raise LbmError(
            f"Cannot get {address} from {huggingface_hub.constants.ENDPOINT} ({type(error).__name__}). Check the name "
            "and the connection, and run `hf auth login` if it is private."
        ) from None


@functools.cache
def _snapshot(name: str, kind: str, revision: str | None, patterns: tuple[str, ...] | None) -> Path:
    import huggingface_hub

    allowed = list(patterns) if patterns else None
    return Path(huggingface_hub.snapshot_download(name, repo_type=kind, revision=revision, allow_patterns=allowed))


def address_of(folder: object) -> str | None:
    """Returns the address of a dataset's folder in the hub's cache, pinned to its revision."""
    found = re.search(r"/datasets--([^/]+)/snapshots/([0-9a-f]{40})$", str(folder))
    return f"hf://datasets/{found[1].replace('--', '/')}@{found[2]}" if found else None
