# The action is that of robosuite's operational-space controller, from -1 to 1. `client` fits openpi's LIBERO example.
format_version: 1
name: libero
description: The simulated Franka of LIBERO.
rate_hz: 20
cameras: [primary, wrist]
state:
  - {name: hand, kind: pose, frame: world, rotation: rotvec}
  - {name: fingers, kind: joints, size: 2, units: m}
action:
  - {name: hand, kind: delta_pose, frame: world, rotation: rotvec, units: controller}
  - {name: gripper, kind: gripper, open: -1, closed: 1}
client:
  images: {primary: observation/image, wrist: observation/wrist_image}
  state: observation/state
