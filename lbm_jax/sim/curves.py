"""The paths that experts and teleoperation share."""

import numpy as np
from jaxtyping import Float

STRIDE = 0.22  # Metres.

_STEP_HEIGHT = 0.07


def eased(phase: float | Float[np.ndarray, "*shape"]) -> Float[np.ndarray, "*shape"]:
    phase = np.clip(phase, 0, 1)
    return phase**2 * (3 - 2 * phase)


def swing(
    stride: Float[np.ndarray, " 3"], phase: float | Float[np.ndarray, "*steps 1"]
) -> Float[np.ndarray, "*steps 3"]:
    """A foot's way from where it stood. It is off the floor before it travels, and arrives before it lands."""
    return stride * eased((phase - 0.15) / 0.7) + np.sin(np.pi * phase) * np.array([0, 0, _STEP_HEIGHT])
