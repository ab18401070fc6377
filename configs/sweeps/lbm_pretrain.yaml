format_version: 1
description: Which share of pretraining each kind of data should have, for Atlas. It has only been checked with --dry-run.
base: small
config: {mixture: lbm_pretrain, steps: 10000, batch_size: 256, held_out_batches: 0}
weights:
  atlas: {min: 0.05, max: 0.6}
  atlas_mts: {max: 0.5}
  ramen: {max: 0.6}
  tri_sim: {max: 0.4}
  droid: {max: 0.3}
  others: {max: 0.5}  # The other 11 Open X-Embodiment datasets.
strategy: regression
budget: {trials: 32}
objective: {measure: action_error, sources: atlas, samples: 2000}
# The search's model is a proxy, so the test uses the real one, for a tenth of its run.
confirmation:
  seeds: 4
  base: lbm_450m
  config: {steps: 4800}
