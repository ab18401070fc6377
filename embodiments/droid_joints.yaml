# DROID as openpi's example client drives it: joint velocities from -1 to 1, and a gripper that is 1 when closed. That
# client insists on chunks of 10 steps. It has never driven a robot.
format_version: 1
name: droid_joints
description: The Franka of droid, by joint velocities.
rate_hz: 15
cameras: [primary, wrist]
state:
  - {name: joint_positions, kind: joints, size: 7, units: rad}
  - {name: gripper, kind: gripper, open: 0, closed: 1}
action:
  - {name: joint_velocities, kind: velocity, size: 7, units: controller}
  - {name: gripper, kind: gripper, open: 0, closed: 1}
client:
  images: {primary: observation/exterior_image_1_left, wrist: observation/wrist_image_left}
  state: {joint_positions: observation/joint_position, gripper: observation/gripper_position}
  steps: 10
