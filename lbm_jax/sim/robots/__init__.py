"""The stand-in robots, by the name of their embodiment."""

from lbm_jax.errors import LbmError, suggest
from lbm_jax.sim.robots.humanoid import ATLAS, ATLAS_MTS
from lbm_jax.sim.robots.parts import StandIn
from lbm_jax.sim.robots.station import RAMEN, SOLO

STAND_INS = {robot.embodiment: robot for robot in (ATLAS, ATLAS_MTS, RAMEN, SOLO)}


def find_stand_in(embodiment: str) -> StandIn:
    """Returns the stand-in for an embodiment's name, or raises an error that suggests one."""
    if embodiment not in STAND_INS:
        raise LbmError(f"--embodiment: there is no simulated '{embodiment}'. {suggest(embodiment, STAND_INS)}")
    return STAND_INS[embodiment]
