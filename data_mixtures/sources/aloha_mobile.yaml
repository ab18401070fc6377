# Unverified: that the base's two values come last, as they do in the authors' own code.
format_version: 1
description: Household tasks, on Mobile ALOHA.
checked: schema
embodiment: aloha_mobile
dataset: aloha_mobile
expect: {version: 0.1.0, episodes: 276}
cameras:
  cam_high: observation/cam_high
  cam_left_wrist: observation/cam_left_wrist
  cam_right_wrist: observation/cam_right_wrist
state: observation/state
action: action
language: [language_instruction]
