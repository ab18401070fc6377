# Name your own recordings with --dataset aloha=FOLDER: a LeRobot dataset, or HDF5 files after `lbm data import`.
format_version: 1
description: Your recordings of an ALOHA.
checked: documentation
embodiment: aloha
dataset: aloha
cameras:
  cam_high: observation/cam_high
  cam_left_wrist: observation/cam_left_wrist
  cam_right_wrist: observation/cam_right_wrist
state: observation/state
action: action
language: [language_instruction]
