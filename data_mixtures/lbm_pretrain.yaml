format_version: 1
description: Atlas, Atlas MTS, Ramen and Open X-Embodiment. You supply the first three, which are not public.
sources:
  # Their weights are not published. These are this project's choice: together, as much as the real Ramen data.
  - {source: atlas, weight: 0.25}
  - {source: atlas_mts, weight: 0.25}
  # From Table S7 of TRI's LBM paper (arXiv 2507.05331). Its UMI data, of weight 0.05, is not public.
  - {source: ramen, weight: 0.5}
  - {source: tri_sim, weight: 0.25}
  - {source: droid, weight: 0.05}
  - {source: nyu_franka_play, weight: 0.05}
  - {source: bc_z, weight: 0.03}
  - {source: fractal, weight: 0.03}
  - {source: furniture_bench, weight: 0.02}
  - {source: bridge, weight: 0.02}
  - {source: language_table, weight: 0.015}
  - {source: hydra, weight: 0.01}
  - {source: autolab_ur5, weight: 0.007}
  - {source: jaco_play, weight: 0.005}
  - {source: viola, weight: 0.005}
  - {source: utokyo_xarm, weight: 0.003}
