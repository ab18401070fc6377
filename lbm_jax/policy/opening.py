"""Opens a policy with the runtime that its folder needs: JAX, or ONNX Runtime."""

import importlib.util
import os

from lbm_jax.errors import LbmError
from lbm_jax.policy.base import BasePolicy
from lbm_jax.policy.loading import find_policy
from lbm_jax.policy.manifest import ONNX_FOLDER, Code
from lbm_jax.policy.onnx.runtime import OnnxPolicy


def open_policy(run: str | os.PathLike[str], euler_steps: int | None = None, code: Code = ()) -> BasePolicy:
    """Loads a run, a policy or an ONNX export. The arguments are those of `Policy.load`."""
    folder = find_policy(run)
    if (folder / ONNX_FOLDER).is_dir():
        if euler_steps:
            raise LbmError(f"--euler-steps: {run} has its own, in its graph. Give the flag to `lbm export`.")
        return OnnxPolicy.load(folder)
    if not importlib.util.find_spec("jax"):
        raise LbmError(f"{run} needs JAX, which is not installed. Run `lbm export --format onnx` where it is.")
    from lbm_jax.policy.policy import Policy

    return Policy.load(folder, euler_steps=euler_steps, code=code)
