"""A mixture: sources with sampling weights."""

import dataclasses
from pathlib import Path
from typing import Self

import numpy as np
import pydantic
from jaxtyping import Float

from lbm_jax.data.frames import Source
from lbm_jax.errors import LbmError
from lbm_jax.files import builtin
from lbm_jax.files.documents import Document, Schema, load_yaml
from lbm_jax.robot.embodiment import Embodiment


class Entry(Schema):
    source: str
    weight: float = pydantic.Field(default=1.0, ge=0, le=1e12)


class MixtureSpec(Document):
    description: str = ""
    sources: tuple[Entry, ...] = pydantic.Field(min_length=1)
    size_exponent: float = pydantic.Field(default=0.0, ge=0, le=2)

    @pydantic.model_validator(mode="after")
    def _check_weights(self) -> Self:
        if not any(entry.weight for entry in self.sources):
            raise ValueError("sources: every weight is zero. Raise at least one")
        return self


@dataclasses.dataclass(frozen=True)
class Mixture:
    sources: tuple[Source, ...]
    probabilities: Float[np.ndarray, " sources"]

    @property
    def embodiments(self) -> list[Embodiment]:
        """In order of appearance. A weight of zero keeps its robot, so the layout does not depend on the weights."""
        return list({source.embodiment.name: source.embodiment for source in self.sources}.values())


def open_mixture(name: str, data_root: Path | None) -> Mixture:
    path = builtin.find("mixture", name)
    spec = load_yaml(path, MixtureSpec)
    files = [builtin.find("source", entry.source, named_in=path) for entry in spec.sources]
    names = [file.stem for file in files]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise LbmError(f"{path}: sources: two are named '{repeated[0]}'. Remove one, or rename its file.")
    sources = tuple(Source(file, data_root) for file in files)
    first_with: dict[str, Source] = {}
    for source in sources:
        first = first_with.setdefault(source.embodiment.name, source)
        if first.embodiment != source.embodiment:
            raise LbmError(
                f"{first.path} and {source.path} use different embodiments that are both named "
                f"'{source.embodiment.name}'. Change 'name' in one of them."
            )
    sizes = np.array([source.frame_count("training") for source in sources], float)
    weights = np.array([entry.weight for entry in spec.sources]) * sizes**spec.size_exponent
    return Mixture(sources, weights / weights.sum())
