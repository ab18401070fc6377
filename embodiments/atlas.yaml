# The fields follow published descriptions of Atlas's policy. Its exact encoding is not public, so their order,
# frames and gripper convention are this project's choice. They have run on the MuJoCo stand-in only.
format_version: 1
name: atlas
description: A 50-joint humanoid driven by hand, torso and foot poses.
rate_hz: 30
cameras: [head_left, head_right]
state:
  - {name: right_hand, kind: pose, frame: world}
  - {name: left_hand, kind: pose, frame: world}
  - {name: right_gripper, kind: gripper, size: 7, units: rad, open: 0, closed: 0.8}
  - {name: left_gripper, kind: gripper, size: 7, units: rad, open: 0, closed: 0.8}
  - {name: neck_yaw, kind: joints, size: 1, units: rad, slot: neck_yaw}
  - {name: torso, kind: pose, frame: world}
  - {name: right_foot, kind: pose, frame: world}
  - {name: left_foot, kind: pose, frame: world}
  - {name: joint_positions, kind: joints, size: 50, units: rad}
  - {name: right_wrist_wrench, kind: wrench, frame: sensor}
  - {name: left_wrist_wrench, kind: wrench, frame: sensor}
  - {name: right_foot_wrench, kind: wrench, frame: sensor}
  - {name: left_foot_wrench, kind: wrench, frame: sensor}
action:
  - {name: right_hand, kind: pose, frame: world, relative_to: right_hand}
  - {name: left_hand, kind: pose, frame: world, relative_to: left_hand}
  - {name: right_gripper, kind: gripper, size: 7, units: rad, open: 0, closed: 0.8}
  - {name: left_gripper, kind: gripper, size: 7, units: rad, open: 0, closed: 0.8}
  - {name: neck_yaw, kind: joints, size: 1, units: rad, slot: neck_yaw}
  - {name: torso, kind: pose, frame: world, relative_to: torso}
  - {name: right_foot, kind: pose, frame: world, relative_to: right_foot}
  - {name: left_foot, kind: pose, frame: world, relative_to: left_foot}
