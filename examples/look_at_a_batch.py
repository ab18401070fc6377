"""Prints a training batch, and plots a policy's predictions over its recorded action chunks.

python examples/look_at_a_batch.py mini robot.yaml runs/mine chunks.png
"""

import sys

from matplotlib.figure import Figure

import lbm_jax

ROWS = 4

config_name, mixture, run, out = sys.argv[1:]
batches = lbm_jax.open_batches(lbm_jax.load_config(config_name, {"mixture": mixture}))
batch = batches[0]
print("images ", batch.observation.images.pixels.shape)
print("states ", batch.observation.body.state.shape)
print("actions", batch.actions.shape, "normalised and padded")

policy = lbm_jax.Policy.load(run)
figure = Figure(figsize=(9, 2.2 * ROWS), layout="constrained")
for row, (left, right) in enumerate(figure.subplots(ROWS, 2, width_ratios=(1, 2))):
    example = batches.example(batch, row)  # The same sample, in the robot's own units.
    predicted = policy.infer(example.observation, example.embodiment)["actions"]
    for image in list(example.observation["images"].values())[:1]:
        left.imshow(image)
    left.set_axis_off()
    right.plot(example.actions, color="0.7")
    right.plot(predicted, linestyle="--")
    right.set_title(f"{example.origin}: recorded in grey", fontsize=9, parse_math=False)
figure.savefig(out)
