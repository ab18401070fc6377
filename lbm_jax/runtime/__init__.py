"""The machine that the model runs on: devices, processes, compiled code, and tuning for CPUs."""
