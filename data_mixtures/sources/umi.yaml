# After `lbm data import dataset.zarr.zip --out umi`. UMI stores no command, so the target is the pose that was reached
# one of the embodiment's steps later. The data has no instruction: copy this file, and add `instructions`.
format_version: 1
description: A replay buffer of the Universal Manipulation Interface, with one gripper.
checked: documentation
embodiment: umi
dataset: umi
rate_hz: 59.94
cameras:
  wrist: observation/camera0_rgb
state:
  hand: {key: [observation/robot0_eef_pos, observation/robot0_eef_rot_axis_angle]}
  gripper: observation/robot0_gripper_width
action:
  hand: {key: action, shift: 3, slice: [0, 6]}
  gripper: {key: action, shift: 3, slice: [6, 7]}
