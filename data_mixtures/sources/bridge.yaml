# BridgeData V2 (Walke et al., 2023), in the RLDS copy named bridge_dataset. Checked on 25 real episodes.
format_version: 1
description: Real WidowX recordings, part of Open X-Embodiment.
embodiment: widowx
dataset: bridge_dataset
cameras:
  primary: observation/image_0
  secondary: observation/image_1
state: observation/state
action: action
language: [language_instruction]
