# A made-up robot that exists only in MuJoCo. No built-in mixture has it, so that it can be the new robot of a fine-tune.
format_version: 1
name: solo
description: One 7-joint arm with a parallel gripper at a table.
rate_hz: 20
cameras: [side, wrist]
state:
  - {name: right_hand, kind: pose, frame: world}
  - {name: right_gripper, kind: gripper, units: m, open: 0.1, closed: 0}
  - {name: joint_positions, kind: joints, size: 7, units: rad}
action:
  - {name: right_hand, kind: pose, frame: world, relative_to: right_hand}
  - {name: right_gripper, kind: gripper, units: m, open: 0.1, closed: 0}
