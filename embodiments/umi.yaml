# The action space of the source umi. It has never driven a robot.
format_version: 1
name: umi
description: One hand-held UMI gripper.
rate_hz: 20
cameras: [wrist]
state:
  - {name: hand, kind: pose, frame: world, rotation: rotvec}
  - {name: gripper, kind: gripper, open: 0.085, closed: 0, units: m}
action:
  - {name: hand, kind: pose, frame: world, rotation: rotvec, relative_to: hand}
  - {name: gripper, kind: gripper, open: 0.085, closed: 0, units: m}
