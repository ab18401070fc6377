# The action space of the source bc_z. It has never driven a robot.
format_version: 1
name: bc_z
description: The Google Robot of bc_z.
rate_hz: 10
cameras: [primary]
state:
  - {name: hand, kind: pose, frame: base, rotation: rotvec}
  - {name: gripper, kind: gripper, open: 1, closed: 0}
action:
  - {name: hand, kind: pose, frame: base, rotation: rotvec, relative_to: hand}
  - {name: gripper, kind: gripper, open: 1, closed: 0}
