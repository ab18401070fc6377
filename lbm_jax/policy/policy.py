"""A trained policy in JAX: observations in, action chunks out, both in the robot's own terms."""

import contextlib
import functools
import os
from collections.abc import Callable
from typing import Self

from lbm_jax.errors import LbmError
from lbm_jax.model.sampler import Sampler
from lbm_jax.policy.base import REMEMBERED_PROMPTS, BasePolicy
from lbm_jax.policy.bundle import Bundle, load_bundle
from lbm_jax.policy.loading import load_robot
from lbm_jax.policy.manifest import Code
from lbm_jax.robot.batch import Text
from lbm_jax.runtime.compilation_cache import keep_compiled_code

MAX_EULER_STEPS = 1000


class Parts:
    """Caches the latest text encoder and compiled sampler, so that successive policies can share them."""

    def __init__(self) -> None:
        self._embedders: dict[str, Callable[[str], Text]] = {}
        self._samplers: dict[str, Sampler] = {}

    def embedder(self, bundle: Bundle) -> Callable[[str], Text]:
        """Returns a function that embeds a prompt with the bundle's text encoder, and remembers recent prompts."""
        key = f"{bundle.manifest.text_encoder} {bundle.manifest.model.text}"
        if key not in self._embedders:
            self._embedders = {key: functools.lru_cache(REMEMBERED_PROMPTS)(bundle.text_encoder().embed)}
        return self._embedders[key]

    def sampler(self, bundle: Bundle, euler_steps: int | None) -> Sampler:
        """Returns a sampler with the bundle's weights, reusing the compiled code if the architecture is the same."""
        manifest = bundle.manifest
        key = f"{bundle.manifest.architecture} {euler_steps}"
        if key in self._samplers:
            return self._samplers[key].with_weights(bundle.weights)
        sampler = Sampler(manifest.skeleton(), bundle.weights, manifest.model, euler_steps)
        self._samplers = {key: sampler.with_weights(None)}
        return sampler


class Policy(BasePolicy):
    """Runs a policy with JAX. Get one from `Policy.load`."""

    def __init__(
        self, bundle: Bundle, euler_steps: int | None = None, parts: Parts | None = None, *, any_robot: bool = False
    ) -> None:
        """Wraps a bundle. `any_robot` admits robots that it does not drive, so a sweep can score a weight of 0."""
        if euler_steps is not None and not (isinstance(euler_steps, int) and 0 < euler_steps <= MAX_EULER_STEPS):
            raise LbmError(f"The Euler steps are {euler_steps!r}. Give a whole number from 1 to {MAX_EULER_STEPS}.")
        with contextlib.suppress(LbmError):  # Inference needs no cache.
            keep_compiled_code()
        parts = parts or Parts()
        embed = parts.embedder(bundle)
        super().__init__(bundle.manifest, bundle.codec, embed, parts.sampler(bundle, euler_steps), any_robot=any_robot)

    @classmethod
    def load(
        cls,
        run: str | os.PathLike[str],
        *,
        euler_steps: int | None = None,
        robot: str | os.PathLike[str] | None = None,
        code: Code = (),
    ) -> Self:
        """Loads a run or a policy: a folder, `gs://...`, `s3://...` or `hf://OWNER/NAME[@REVISION]`.

        `euler_steps` replaces the policy's own number. `robot` is a robot's file, whose `limits` and `motion` apply.
        `code` has the files of your own classes, if the policy was trained with any.
        """
        policy = cls(load_bundle(run, code), euler_steps)
        return policy.with_robot(load_robot(os.fspath(robot), None), os.fspath(robot)) if robot else policy
