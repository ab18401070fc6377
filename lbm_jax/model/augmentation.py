"""Random changes to the training images. They run on the accelerator, so that the loader only decodes."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, UInt8

from lbm_jax.model.config import AugmentConfig
from lbm_jax.robot.batch import Batch

_LUMA = (0.299, 0.587, 0.114)
_REPAINTS = 12
_SAME_COLOUR = 20  # A distance in RGB levels. The change fades out beyond it.


def augment(batch: Batch, key: PRNGKeyArray, config: AugmentConfig) -> Batch:
    """Randomly repaints, shifts, zooms and colour-jitters a batch's images.

    An image's change depends only on `key`, its camera and its sample's index in the global batch. Cached
    features are left as they are.
    """
    if not config.changes_images or batch.observation.images.pixels.dtype != jnp.uint8:
        return batch
    images = batch.observation.images
    places = jnp.take_along_axis(batch.draw.reshape(len(images.owner), -1), images.owner, axis=1)

    def change(image: Array, place: Array, camera: Array) -> Array:
        return change_image(image, jax.random.fold_in(jax.random.fold_in(key, place), camera), config)

    return batch.with_pixels(jax.vmap(jax.vmap(change))(images.pixels, places, images.camera))


def change_image(
    image: UInt8[Array, "size size 3"], key: PRNGKeyArray, config: AugmentConfig
) -> UInt8[Array, "size size 3"]:
    """Augments one image. Every change is centred on the identity, which is what a policy gets at run time."""
    down, right, zoom, brightness, contrast, saturation, hue = jax.random.uniform(key, (7,), minval=-1)
    pixels = jnp.moveaxis(image, -1, 0).astype(jnp.float32)  # Whole planes vectorise, and three channels do not.
    if config.repaint:
        pixels = _repaint(pixels, jax.random.fold_in(key, 1), config.repaint)
    if config.shift or config.zoom:
        rows, columns = (_resampling(len(image), 1 + config.zoom * zoom, config.shift * by) for by in (down, right))
        pixels = jnp.einsum("ay,cyx,bx->cab", rows, pixels, columns)
    if config.saturation or config.hue or config.contrast:
        grey = (pixels * jnp.array(_LUMA)[:, None, None]).sum(axis=0)
        colour = (pixels - grey) * (1 + config.saturation * saturation)
        if config.hue:  # A rotation about the grey axis.
            angle = 2 * jnp.pi * config.hue * hue
            mean = colour.mean(axis=0)
            across = (jnp.roll(colour, 1, axis=0) - jnp.roll(colour, -1, axis=0)) / jnp.sqrt(3)
            colour = mean + (colour - mean) * jnp.cos(angle) + across * jnp.sin(angle)
        pixels = grey.mean() + (grey + colour - grey.mean()) * (1 + config.contrast * contrast)
    pixels = jnp.clip(jnp.round(pixels * (1 + config.brightness * brightness)), 0, 255)
    return jnp.moveaxis(pixels.astype(jnp.uint8), 0, -1)


def _repaint(pixels: Float[Array, "3 size size"], key: PRNGKeyArray, amount: float) -> Float[Array, "3 size size"]:
    """Draws some pixels, and moves all that have the colour of each by a random offset.

    A colour is drawn as often as it fills the image, so tables and walls change, and small objects seldom do.
    """
    draws = jax.random.uniform(key, (_REPAINTS, 4))
    colours = pixels.reshape(3, -1).T[(draws[:, 3] * pixels[0].size).astype(jnp.int32)]
    offsets = 255 * amount * (2 * draws[:, :3, None, None] - 1)
    moves = jnp.zeros_like(pixels)
    for colour, offset in zip(colours, offsets, strict=True):
        distance = sum((plane - level) ** 2 for plane, level in zip(pixels, colour, strict=True))
        moves += jnp.clip(2 - distance / _SAME_COLOUR**2, 0, 1) * (offset - moves)
    return jnp.clip(pixels + moves, 0, 255)


def _resampling(size: int, scale: Array, shift: Array) -> Float[Array, "size size"]:
    """Returns linear interpolation along one axis as a matrix, since TPUs gather slowly. Edge pixels are repeated."""
    places = jnp.arange(size)
    centre = (size - 1) / 2
    wanted = jnp.clip(centre + (places - centre) * scale + shift * size, 0, size - 1)
    return jnp.maximum(1 - jnp.abs(wanted[:, None] - places), 0)
