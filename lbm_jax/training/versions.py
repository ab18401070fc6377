"""What a run was started with: its code, its libraries and its devices."""

import contextlib
import datetime
import functools
import hashlib
import importlib.metadata
import platform
import subprocess
from pathlib import Path

import jax

import lbm_jax
from lbm_jax.files.documents import Schema

_PACKAGE = Path(lbm_jax.__file__).parent
_LIBRARIES = (
    *("jax", "jaxlib", "libtpu", "flax", "optax", "orbax-checkpoint", "numpy", "scipy"),
    *("grain", "transformers", "pillow", "simplejpeg", "cykooz-resizer"),
)


class Start(Schema):
    step: int
    time: str
    processes: int
    devices: str
    versions: dict[str, str]


def describe_start(step: int) -> Start:
    return Start(
        step=step,
        time=datetime.datetime.now(datetime.UTC).isoformat(),
        processes=jax.process_count(),
        devices=f"{jax.device_count()} x {jax.devices()[0].device_kind}",
        versions=_versions(),
    )


@functools.cache
def _versions() -> dict[str, str]:
    versions = {"lbm-jax": lbm_jax.__version__, "code": _source_digest(), "python": platform.python_version()}
    if commit := _commit():
        versions["commit"] = commit
    for name in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions


def _source_digest() -> str:
    """It also tells apart installed copies, and edits that were never committed."""
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(_PACKAGE.rglob("*.py")))).hexdigest()[:16]


def _commit() -> str:
    if not (_PACKAGE.parent / ".git").exists():  # Git would find the repository around a virtual environment.
        return ""
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        return subprocess.run(command, cwd=_PACKAGE, capture_output=True, text=True, timeout=30).stdout.strip()
    except (OSError, subprocess.TimeoutExpired):
        return ""
