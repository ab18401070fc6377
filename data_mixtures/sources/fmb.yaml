# The schema describes no feature. Unverified: the rate, the quaternion's order, that 1 closes the gripper, and RGB order.
format_version: 1
description: Grasping and inserting pegs, on a Franka.
checked: schema
embodiment: fmb
dataset: fmb
expect: {version: 0.1.0, episodes: 1804}
cameras:
  primary: observation/image_side_1
  secondary: observation/image_side_2
  wrist: observation/image_wrist_1
state:
  hand: observation/eef_pose
  gripper: {key: observation/state_gripper_pose, open: 0, closed: 1}
  joint_positions: observation/joint_pos
action:
  hand: {key: action, slice: [0, 6]}
  gripper: {key: action, slice: [6, 7], open: 0, closed: 1}
language: [language_instruction]
