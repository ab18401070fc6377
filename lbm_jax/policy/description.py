"""What a robot's program has to know of a policy, as plain values. It is the server's first message."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lbm_jax.policy.manifest import BaseManifest
from lbm_jax.robot.codec import Codec
from lbm_jax.robot.embodiment import Embodiment
from lbm_jax.robot.envelope import Envelope, Range, accepted_range, default_limits, motions_of, rests_of


def describe(
    manifest: BaseManifest, codec: Codec, robot: Embodiment, camera_sets: Sequence[Sequence[str]]
) -> dict[str, Any]:
    """Returns the robot's rate, fields, limits, cameras and action chunk length, as plain values."""
    recordings = (source.simulated for source in manifest.sources_of(robot.name))
    simulated = dict.fromkeys((each.embodiment, each.task) for each in recordings if each)
    return {
        "format_version": 1,
        **robot.describe(),
        "action": describe_actions(robot, manifest.envelopes.get(robot.name)),
        "state": describe_state(manifest, codec, robot),
        "chunk_steps": codec.steps(robot.name),
        "history_steps": codec.history_steps(robot.name),
        "cameras": list(map(list, dict.fromkeys(map(tuple, camera_sets)))),
        "image_size": codec.settings.image_size,
        "simulated": [{"embodiment": stand_in, "task": task} for stand_in, task in simulated],
    }


def describe_state(manifest: BaseManifest, codec: Codec, robot: Embodiment) -> list[dict[str, Any]]:
    """Describes the state's fields, each with the values that the policy accepts."""
    envelope = manifest.envelopes.get(robot.name)
    seen = envelope.state if envelope else _normalised_ranges(codec, robot)
    anchors = {name for field in robot.action for name in (field.relative_to, field.hold)}
    return [
        described | {"accepted": accepted_range(field, seen[field.name], field.name in anchors)}
        for field, described in zip(robot.state, robot.describe()["state"], strict=True)
    ]


def describe_actions(robot: Embodiment, envelope: Envelope | None) -> list[dict[str, Any]]:
    """Describes the action's fields, each with what the executor needs to hold, retime and limit it."""
    described: list[dict[str, Any]] = robot.describe()["action"]
    for field, values in zip(robot.action, described, strict=True):
        moves = envelope.action[field.name] if envelope else None
        values["motion"] = motions_of(field, moves)
        if moves:
            values["rest"] = [None if np.isnan(each) else each for each in rests_of(field, moves).tolist()]
            values["default_limits"] = default_limits(field, moves, robot.rate_hz)
    return described


def _normalised_ranges(codec: Codec, robot: Embodiment) -> dict[str, Range]:
    """Returns the states' usual ranges from the statistics, for a policy that was saved without an envelope."""
    scaling = codec.statistics[robot.name].state
    ranges = {}
    start = 0
    for field in robot.state:
        plain = 3 if field.rotation else field.size
        centre, half_range = (each[start : start + plain] for each in (scaling.centre, scaling.half_range))
        angles = [np.pi] * (field.size - plain)
        low = [*(centre - half_range).tolist(), *(-each for each in angles)]
        ranges[field.name] = Range(low=tuple(low), high=(*(centre + half_range).tolist(), *angles))
        start += field.encoded_size
    return ranges
