# It has trained on real Bridge recordings, and has never driven a robot.
format_version: 1
name: widowx
description: The WidowX 250 arm of BridgeData V2, driven by end-effector steps.
rate_hz: 5
cameras: [primary, secondary]
state:
  - {name: hand, kind: pose, frame: base, rotation: euler_xyz}
  - {name: gripper, kind: gripper, open: 1, closed: 0}
action:
  - {name: hand, kind: delta_pose, frame: base, rotation: euler_xyz}
  - {name: gripper, kind: gripper, open: 1, closed: 0}
