# The stored actions are not used: their residuals are too large for one step, and users report the gripper's command
# stuck at 0. The target is the next step's own pose and gripper. As in Octo, a policy's steps and failures are kept:
# filter on observation/present/intervention and observation/episode_success to drop them. OpenVLA reports that later
# versions are broken.
format_version: 1
description: 100 tabletop tasks, on a Google Robot.
checked: schema
embodiment: bc_z
dataset: bc_z
expect: {version: 0.1.0, episodes: 43264}
held_out_split: val
cameras:
  primary: observation/image
state:
  hand: {key: [observation/present/xyz, observation/present/axis_angle]}
  gripper: {key: observation/present/sensed_close, open: 0.2, closed: 1}
action:
  hand: {key: [observation/present/xyz, observation/present/axis_angle], shift: 1}
  gripper: {key: observation/present/sensed_close, shift: 1, open: 0.2, closed: 1}
language: [observation/natural_language_instruction]
