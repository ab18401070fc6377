"""A robot's file beside a trained policy, for the keys that training does not depend on."""

import dataclasses

from lbm_jax.data.source import SourceSpec
from lbm_jax.errors import LbmError
from lbm_jax.files import builtin
from lbm_jax.files.documents import has_key, load_yaml
from lbm_jax.policy.bundle import Bundle
from lbm_jax.robot.embodiment import Embodiment


def load_robot(file: str, wanted: str | None) -> Embodiment:
    """From an embodiment, or a source that has one."""
    path = builtin.find("embodiment", file)
    robot = (
        load_yaml(path, SourceSpec).load_embodiment(path) if has_key(path, "dataset") else load_yaml(path, Embodiment)
    )
    if wanted not in (None, robot.name):
        raise LbmError(f"--robot: {path} is of '{robot.name}', and --embodiment is '{wanted}'. Make them agree.")
    return robot


def with_robot(bundle: Bundle, robot: Embodiment, file: str | None) -> Bundle:
    layout = bundle.manifest.layout
    if robot.name not in layout.names or not robot.is_same(layout.embodiment(robot.name)):
        raise LbmError(
            f"--robot: the policy has no '{robot.name}' as in {file}. "
            "Only limits, motion, client and gymnasium may differ."
        )
    robots = tuple(robot if each.name == robot.name else each for each in layout.embodiments)
    layout = layout.model_copy(update={"embodiments": robots})
    manifest = bundle.manifest.model_copy(update={"layout": layout})
    return dataclasses.replace(bundle, manifest=manifest, codec=dataclasses.replace(bundle.codec, layout=layout))
