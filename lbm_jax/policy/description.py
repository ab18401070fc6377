"""What a robot's program has to know of a policy, as plain values. It is the server's first message."""

from collections.abc import Sequence
from typing import Any

from lbm_jax.policy.bundle import Manifest
from lbm_jax.robot.codec import Codec
from lbm_jax.robot.embodiment import Embodiment


def describe(
    manifest: Manifest, codec: Codec, robot: Embodiment, camera_sets: Sequence[Sequence[str]]
) -> dict[str, Any]:
    recordings = (source.simulated for source in manifest.sources_of(robot.name))
    simulated = dict.fromkeys((each.embodiment, each.task) for each in recordings if each)
    return {
        "format_version": 1,
        **robot.describe(),
        "chunk_steps": codec.steps(robot.name),
        "history_steps": codec.history_steps(robot.name),
        "cameras": list(map(list, dict.fromkeys(map(tuple, camera_sets)))),
        "image_size": codec.settings.image_size,
        "simulated": [{"embodiment": stand_in, "task": task} for stand_in, task in simulated],
    }
