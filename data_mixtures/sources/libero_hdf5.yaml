# LIBERO's own HDF5 files, after `lbm data import`, which turns their images upright. Each observation was stored after
# its action, so the action that follows from it is the next step's.
format_version: 1
description: Any suite of LIBERO, from its original files.
checked: documentation
embodiment: libero
dataset: libero_hdf5
cameras:
  primary: observation/agentview_rgb
  wrist: observation/eye_in_hand_rgb
state:
  hand: observation/ee_states
  fingers: observation/gripper_states
action:
  hand: {key: action, shift: 1, slice: [0, 6]}
  gripper: {key: action, shift: 1, slice: [6, 7]}
language: [language_instruction]
