format_version: 1
description: The three simulated stand-ins, as the demo records them.
sources:
  - {source: sim_atlas, weight: 1}
  - {source: sim_atlas_mts, weight: 1}
  - {source: sim_ramen, weight: 1}
