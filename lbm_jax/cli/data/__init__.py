"""Inspect, audit, review, import and mix datasets."""

from types import ModuleType

from lbm_jax.cli.data import checking, importing, inspecting, mixing, resizing, reviewing

COMMANDS: dict[str, ModuleType] = {
    "inspect": inspecting,
    "check": checking,
    "review": reviewing,
    "import": importing,
    "resize": resizing,
    "mixture": mixing,
}
