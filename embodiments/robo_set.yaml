# The action space of the source robo_set. It has never driven a robot.
format_version: 1
name: robo_set
description: The Franka of RoboSet.
rate_hz: 5
cameras: [primary, secondary, wrist]
state:
  - {name: joint_positions, kind: joints, size: 7, units: rad}
  - {name: gripper_state, kind: vector, size: 1}
action:
  - {name: joint_positions, kind: joints, size: 7, units: rad, relative_to: joint_positions, hold: joint_positions}
  - {name: gripper, kind: gripper, open: 1, closed: 0}
