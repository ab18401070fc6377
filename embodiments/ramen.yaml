# Modelled on TRI's two-arm stations. It has run on the MuJoCo stand-in only.
format_version: 1
name: ramen
description: Two 7-joint arms with parallel grippers at a table.
rate_hz: 30
cameras: [scene_left, scene_right, wrist_left_plus, wrist_left_minus, wrist_right_plus, wrist_right_minus]
state:
  - {name: right_hand, kind: pose, frame: world}
  - {name: left_hand, kind: pose, frame: world}
  - {name: right_gripper, kind: gripper, units: m, open: 0.1, closed: 0}
  - {name: left_gripper, kind: gripper, units: m, open: 0.1, closed: 0}
  - {name: joint_positions, kind: joints, size: 14, units: rad}
  - {name: right_wrist_wrench, kind: wrench, frame: sensor}
  - {name: left_wrist_wrench, kind: wrench, frame: sensor}
action:
  - {name: right_hand, kind: pose, frame: world, relative_to: right_hand}
  - {name: left_hand, kind: pose, frame: world, relative_to: left_hand}
  - {name: right_gripper, kind: gripper, units: m, open: 0.1, closed: 0}
  - {name: left_gripper, kind: gripper, units: m, open: 0.1, closed: 0}
