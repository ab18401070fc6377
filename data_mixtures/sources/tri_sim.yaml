format_version: 1
description: TRI's simulated two-arm demonstrations from LBM Eval, after `lbm data import tasks --out tri_sim`.
checked: documentation
embodiment: ramen
dataset: tri_sim
rate_hz: 10
# The four that both stations have. A camera that a station lacks is imported as black, which training takes for absent.
cameras:
  scene_left: observation/scene_left
  scene_right: observation/scene_right
  wrist_left_plus: observation/wrist_left_plus
  wrist_right_minus: observation/wrist_right_minus
state:
  right_hand: {key: [observation/actual/poses/right/xyz, observation/actual/poses/right/rot_6d]}
  left_hand: {key: [observation/actual/poses/left/xyz, observation/actual/poses/left/rot_6d]}
  right_gripper: observation/actual/grippers/right
  left_gripper: observation/actual/grippers/left
  joint_positions: {key: [observation/actual/joint_position/right, observation/actual/joint_position/left]}
  # As stored: TRI's description gives neither the frame nor the order of force and torque.
  right_wrist_wrench: observation/actual/external_wrench/right
  left_wrist_wrench: observation/actual/external_wrench/left
action: action
language: [language_instruction]
keep_episodes: [episode_metadata/success]
