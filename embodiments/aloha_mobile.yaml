# The action space of the source aloha_mobile. It has never driven a robot.
format_version: 1
name: aloha_mobile
description: Mobile ALOHA's two arms, and the forward and turning speed of its base.
rate_hz: 50
cameras: [cam_high, cam_left_wrist, cam_right_wrist]
state:
  - {name: left_arm, kind: joints, size: 6, units: rad, slot: viperx_left}
  - {name: left_gripper, kind: gripper, open: 1, closed: 0}
  - {name: right_arm, kind: joints, size: 6, units: rad, slot: viperx_right}
  - {name: right_gripper, kind: gripper, open: 1, closed: 0}
action:
  - {name: left_arm, kind: joints, size: 6, units: rad, slot: viperx_left, relative_to: left_arm, hold: left_arm}
  - {name: left_gripper, kind: gripper, open: 1, closed: 0}
  - {name: right_arm, kind: joints, size: 6, units: rad, slot: viperx_right, relative_to: right_arm, hold: right_arm}
  - {name: right_gripper, kind: gripper, open: 1, closed: 0}
  - {name: base, kind: velocity, size: 2}
