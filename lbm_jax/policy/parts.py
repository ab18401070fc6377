"""What policies that are loaded one after another can share: the last one's text encoder and compiled code."""

import functools
from collections.abc import Callable

from lbm_jax.model.pretrained.text_table import TextTable
from lbm_jax.model.sampler import Sampler
from lbm_jax.policy.bundle import Bundle

_REMEMBERED_PROMPTS = 256


class Parts:
    def __init__(self) -> None:
        self._embedders: dict[str, Callable[[str], TextTable]] = {}
        self._samplers: dict[str, Sampler] = {}

    def embedder(self, bundle: Bundle) -> Callable[[str], TextTable]:
        key = f"{bundle.manifest.text_encoder} {bundle.manifest.model.text.max_tokens}"
        if key not in self._embedders:
            embed = functools.partial(TextTable.of_one, bundle.text_encoder())
            self._embedders = {key: functools.lru_cache(_REMEMBERED_PROMPTS)(embed)}
        return self._embedders[key]

    def sampler(self, bundle: Bundle, euler_steps: int | None) -> Sampler:
        manifest, key = bundle.manifest, f"{bundle.manifest.architecture} {euler_steps}"
        if key in self._samplers:
            return self._samplers[key].with_weights(bundle.weights)
        sampler = Sampler(manifest.skeleton(), bundle.weights, manifest.model, euler_steps)
        self._samplers = {key: sampler.with_weights(None)}
        return sampler
