# The stored pose is a phone's odometry, which a robot would not have, so it is no input. The schema describes no
# feature. Unverified: the rate, the step's frame and rotation, and the gripper's ends.
format_version: 1
description: Short tasks in real homes, with a hand-held gripper.
checked: schema
embodiment: dobbe
dataset: dobbe
expect: {version: 0.1.0, episodes: 5208}
cameras:
  wrist: observation/wrist_image
state: observation/gripper
action: action
language: [language_instruction]
