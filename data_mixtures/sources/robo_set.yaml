# As in OpenVLA, the action is joint positions, and its gripper is clipped and inverted. Unverified: the rate.
format_version: 1
description: Kitchen tasks, on a Franka.
checked: schema
embodiment: robo_set
dataset: robo_set
expect: {version: 0.1.0, episodes: 18250}
cameras:
  primary: observation/image_left
  secondary: observation/image_right
  wrist: observation/image_wrist
state: observation/state
action:
  joint_positions: {key: action, slice: [0, 7]}
  gripper: {key: action, slice: [7, 8], clip: [0, 1], open: 0, closed: 1}
language: [language_instruction]
