"""The hardware that a run can be planned for, by the names that clouds sell it under."""

import dataclasses
import math
import re
from typing import Literal, NamedTuple, Self

from lbm_jax.errors import LbmError
from lbm_jax.runtime.devices import PEAKS
from lbm_jax.training.sharding import group_size

MAX_SLICES = 16
MAX_CHIPS = 4096


class Chip(NamedTuple):
    platform: Literal["tpu", "gpu"]
    kind: str  # As JAX names the device.
    gibibytes: float
    memory_rate: float  # Bytes a second, as are the next two.
    link_rate: float  # Into one chip, from the others of its slice or host.
    network_rate: float  # One chip's share of the network between slices or hosts.
    cores: int  # One chip's share of its host's vCPUs, in the clouds' usual machines.
    axes: int = 0  # The dimensions of a TPU's interconnect.
    most: int = MAX_CHIPS  # The most chips in one slice.


_CHIPS = {
    "v4": Chip("tpu", "TPU v4", 32, 1.2e12, 270e9, 6.25e9, 60, 3),
    "v5e": Chip("tpu", "TPU v5 lite", 16, 0.81e12, 180e9, 3.125e9, 28, 2, 256),
    "v5p": Chip("tpu", "TPU v5", 95, 2.8e12, 540e9, 6.25e9, 52, 3),
    "v6e": Chip("tpu", "TPU v6 lite", 32, 1.6e12, 360e9, 12.5e9, 45, 2, 256),
    "a100": Chip("gpu", "A100", 80, 2.0e12, 300e9, 6.25e9, 12),
    "h100": Chip("gpu", "H100", 80, 3.35e12, 450e9, 50e9, 24),
    "h200": Chip("gpu", "H200", 140, 4.8e12, 450e9, 50e9, 24),
}
_CHIPS_PER_HOST = {"tpu": 4, "gpu": 8}
_SMALLEST_TORUS = {2: 256, 3: 64}  # Chips, by axes. A smaller slice lacks the links that wrap around.
_GPU_SHARE = 0.75  # What JAX takes of a GPU's memory by default.


@dataclasses.dataclass(frozen=True)
class Target:
    """Describes the hardware to plan for: a family of chips, and how many there are."""

    family: str
    per_slice: int  # Chips.
    slices: int = 1

    @classmethod
    def parse(cls, name: str, slices: int = 1) -> Self:
        """Parses a name such as `v5e-256` or `h100-8`."""
        found = re.fullmatch(r"([a-z\d]+)-([1-9]\d{0,5})", name.lower().replace("v5litepod", "v5e"), re.ASCII)
        if not found or found[1] not in _CHIPS:
            raise LbmError(f"--target: '{name}' is unknown. Give KIND-COUNT, such as v5e-256, of: {', '.join(_CHIPS)}.")
        chip = _CHIPS[found[1]]
        count = int(found[2])
        cores = 2 if chip.axes == 3 else 1  # Those TPUs are named by their cores.
        if chip.platform == "tpu":
            counts = [cores * 2**power for power in range(2, chip.most.bit_length())]
            if count not in counts:
                raise LbmError(
                    f"--target: {name} cannot be planned. Give one of these counts: {', '.join(map(str, counts))}."
                )
        elif slices > 1:
            raise LbmError(f"--slices: only TPUs come in slices. Count all the GPUs in --target, as in {found[1]}-64.")
        if slices > MAX_SLICES or slices * count // cores > MAX_CHIPS:
            raise LbmError(f"--target: at most {MAX_CHIPS} chips in {MAX_SLICES} slices can be planned. Give fewer.")
        return cls(found[1], count // cores, slices)

    @property
    def chip(self) -> Chip:
        return _CHIPS[self.family]

    @property
    def chips(self) -> int:
        return self.per_slice * self.slices

    @property
    def bytes_per_chip(self) -> int:
        return int(self.chip.gibibytes * 2**30 * (_GPU_SHARE if self.chip.platform == "gpu" else 1))

    @property
    def processes(self) -> int:
        """Returns the processes that the launchers start: one for each host of a TPU, or for each GPU."""
        return self.chips // _CHIPS_PER_HOST["tpu"] if self.chip.platform == "tpu" else self.chips

    @property
    def linked(self) -> int:
        """Returns how many chips a fast interconnect joins: a TPU's slice, or a host's GPUs."""
        return self.per_slice if self.chip.platform == "tpu" else math.gcd(self.per_slice, _CHIPS_PER_HOST["gpu"])

    def fsdp_group(self, fsdp: int | Literal["auto"]) -> int:
        """Returns the chips that share one copy of the training state."""
        return group_size(fsdp, self.linked, self.chip.platform)

    def network_rate(self, span: int, stride: int = 1) -> float:
        """Returns the bytes a second for a collective between every `stride`-th of `span` neighbouring chips."""
        chip = self.chip
        link = chip.link_rate / (2 if self.per_slice < _SMALLEST_TORUS.get(chip.axes, 0) else 1)
        # Its members within one slice or host each carry a part of the traffic to the others.
        return link if span <= self.linked else min(link, chip.network_rate * max(1, self.linked // stride))

    def seconds(self, flops: float, utilisation: float) -> float:
        """Returns the time that all the chips take for `flops`, at the share `utilisation` of their peak rate."""
        return flops / (utilisation * self.chips * PEAKS[self.chip.kind])

    @property
    def topology(self) -> str:
        """Returns a TPU slice's squarest topology, such as v5p:4x4x8. The smallest of three axes is written 2x2x1."""
        doublings = self.per_slice.bit_length() - 1
        axes = self.chip.axes
        sides = [2 ** ((doublings + axis) // axes) for axis in range(axes)]
        return f"{self.family}:{'x'.join(map(str, sorted(sides, key=lambda side: side == 1)))}"
