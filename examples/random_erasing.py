"""A per-sample transform that hides a random square of each image.

lbm train mini --config.mixture=robot.yaml --workdir runs/erased \
    --config.sample_transform=examples/random_erasing.py:RandomErasing
"""

from lbm_jax import datasets


class RandomErasing(datasets.SampleTransform):
    def __call__(self, sample, rng):
        for frame in sample.images:
            for image in frame.values():
                side = len(image) // 4
                top, left = rng.integers(len(image) - side, size=2)
                image[top : top + side, left : left + side] = 128
        return sample
