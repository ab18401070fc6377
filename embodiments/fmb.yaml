# The action space of the source fmb. It has never driven a robot.
format_version: 1
name: fmb
description: The Franka of the Functional Manipulation Benchmark.
rate_hz: 10
cameras: [primary, secondary, wrist]
state:
  - {name: hand, kind: pose, frame: base, rotation: quat_xyzw}
  - {name: gripper, kind: gripper, open: 1, closed: 0}
  - {name: joint_positions, kind: joints, size: 7, units: rad}
action:
  - {name: hand, kind: delta_pose, frame: base, rotation: euler_xyz, units: controller}
  - {name: gripper, kind: gripper, open: 1, closed: 0}
