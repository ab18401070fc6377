# The episodes of the source droid, with the cameras, state and action that openpi's DROID client uses.
format_version: 1
description: Many tasks in many real scenes, on a Franka, by joint velocities.
checked: documentation
embodiment: droid_joints
dataset: droid
expect: {version: 1.0.1, episodes: 95658}
cameras:
  primary: observation/exterior_image_1_left
  wrist: observation/wrist_image_left
state:
  joint_positions: observation/joint_position
  gripper: observation/gripper_position
action:
  joint_velocities: action_dict/joint_velocity
  gripper: action_dict/gripper_position
language: [language_instruction, language_instruction_2, language_instruction_3]
keep_episodes: [{key: episode_metadata/file_path, contains: success}]
drop_idle: {seconds: 0.5}
