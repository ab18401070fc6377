format_version: 1
description: Three copies of one simulated source. No mixture is better than another, and a working sweep says so.
base: tiny
config:  # The cheapest recipe, since a sweep trains it many times.
  steps: 150
  held_out_batches: 0
  optimizer: {learning_rate: 4.0e-3, muon: false, weight_decay: 0.01, ema_decay: 0.99}
  augment: {shift: 0, repaint: 0}
  model: {horizon: 32, width: 64, depth: 2, history: 0, image: {size: 48}}
record:
  first: &copy {embodiment: solo, task: pick_place, episodes: 20, source: {held_out: 0.25}}
  second: *copy
  third: *copy
strategy: regression
budget: {trials: 8}
objective: {measure: action_error, sources: first}
confirmation: {seeds: 4}
