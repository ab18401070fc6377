# OpenVLA's copy of LIBERO (Liu et al., 2023): at 256 pixels, upright, and without idle steps or failures.
format_version: 1
description: The LIBERO-10 suite of simulated tasks, on a Franka.
checked: documentation
embodiment: libero
dataset: libero_10_no_noops
expect: {version: 1.0.0}
cameras:
  primary: observation/image
  wrist: observation/wrist_image
state: observation/state
action: action
language: [language_instruction]
