format_version: 1
description: Simulated data with a planted fault. A working sweep leaves `corrupted` out. It runs on a laptop.
base: tiny
config:  # The cheapest recipe, since a sweep trains it many times.
  steps: 300
  held_out_batches: 0
  save_every: 250
  optimizer: {learning_rate: 4.0e-3, muon: false, weight_decay: 0.01, ema_decay: 0.99}
  augment: {shift: 0, repaint: 0}
  model: {horizon: 32, width: 64, depth: 2, history: 0, image: {size: 48}}
record:
  target: {embodiment: solo, task: pick_place, episodes: 40, source: {held_out: 0.25}}
  # Other scenes, and only the red and the green cube.
  related:
    embodiment: solo
    task: pick_place
    episodes: 90
    seed: 1
    source: {keep_episodes: {key: episode_metadata/goal, contains: re}}
  # The target's own episodes, with the hand half a second early and the gripper inverted.
  corrupted:
    embodiment: solo
    task: pick_place
    episodes: 40
    source:
      held_out: 0.25
      action:
        right_hand: {key: action, slice: [0, 9], shift: 10}
        right_gripper: {key: action, slice: [9, 10], open: 0, closed: 0.1}
strategy: regression
budget: {trials: 12}
objective: {measure: action_error, sources: target}
confirmation:
  seeds: 4
  config: {steps: 1000}
  objective: {measure: success, sources: target, episodes: 30}
