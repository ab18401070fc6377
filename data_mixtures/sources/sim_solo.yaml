format_version: 1
description: Simulated pick_place, from `lbm record --embodiment solo`. A made-up robot, not real robot data.
checked: simulated_episodes
embodiment: solo
dataset: sim_solo
cameras:
  side: observation/side
  wrist: observation/wrist
state: observation/state
action: action
language: [language_instruction, language_instruction_2, language_instruction_3]
early_frames: {count: 6, share: 0.4}
