# The action space of the source dobbe. It has never driven a robot.
format_version: 1
name: dobbe
description: The hand-held gripper of Dobb-E, which a Hello Stretch copies.
rate_hz: 3.75
cameras: [wrist]
state:
  - {name: gripper, kind: gripper, open: 1, closed: 0}
action:
  - {name: hand, kind: delta_pose, frame: hand, rotation: rotvec}
  - {name: gripper, kind: gripper, open: 1, closed: 0}
