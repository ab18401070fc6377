# The action is an absolute pose. Octo reads its quaternion as xyzw, but the Panda's kinematics at the published mean
# joints fit wxyz. That is from statistics only.
format_version: 1
description: Picking up and inserting, on a Franka.
checked: schema
embodiment: iamlab
dataset: iamlab_cmu_pickup_insert_converted_externally_to_rlds
expect: {version: 0.1.0, episodes: 631}
cameras:
  primary: observation/image
  wrist: observation/wrist_image
state:
  joint_positions: {key: observation/state, slice: [0, 7]}
  gripper_state: {key: observation/state, slice: [7, 8]}
action:
  hand: {key: action, slice: [0, 7], rotation: quat_wxyz}
  gripper: {key: action, slice: [7, 8]}
language: [language_instruction]
