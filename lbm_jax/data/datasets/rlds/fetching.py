"""Reads indexed images out of their shards, all of a batch at once, and decodes them one at a time."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from lbm_jax.data.datasets.images import decode_image
from lbm_jax.data.datasets.rlds import tfrecord
from lbm_jax.data.datasets.rlds.tfrecord import damaged
from lbm_jax.io import storage
from lbm_jax.io.storage import Location
from lbm_jax.robot.codec import RgbImage

_CHUNK_BYTES_AT_ONCE = 2**28


class StoredImage(NamedTuple):
    shard: Location
    chunk: tuple[int, ...]  # With `offset`, as in a `Record`.
    offset: int
    length: int
    checksum: int
    key: str
    bgr: bool


class DecodedImages(Sequence[dict[str, RgbImage]]):
    """Each sample's images by camera, in RGB. They are decoded when asked for, and so are used while in cache."""

    def __init__(self, samples: Sequence[Mapping[str, StoredImage]]) -> None:
        self._samples = samples
        wanted = [image for sample in samples for image in sample.values()]
        try:
            plain = [image for image in wanted if not image.chunk[1]]
            contents = storage.read_ranges([(image.shard, image.offset, image.length) for image in plain])
            self._contents = dict(zip(plain, contents, strict=True))
            self._read_chunks([image for image in wanted if image.chunk[1]])
        except FileNotFoundError as error:
            raise damaged(error.filename, "is missing") from None

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, number: Any) -> Any:
        return {camera: self._decode(image) for camera, image in self._samples[number].items()}

    def _read_chunks(self, images: Sequence[StoredImage]) -> None:
        """A compressed chunk has to be read whole, so only so many are in memory at a time."""
        if not images:
            return
        from lbm_jax.data.datasets.rlds.arrayrecord import unpack_chunk  # Workers on TFRecord are spared its libraries.

        within: dict[tuple[Any, ...], list[StoredImage]] = {}
        for image in images:
            within.setdefault((image.shard, *image.chunk), []).append(image)
        chunks = list(within)
        count = max(1, _CHUNK_BYTES_AT_ONCE // max(length for _, _, length in chunks))
        for first in range(0, len(chunks), count):
            some = chunks[first : first + count]
            for chunk, stored in zip(some, storage.read_ranges(some), strict=True):
                try:
                    records = unpack_chunk(stored, chunk[1])
                except ValueError:
                    raise damaged(chunk[0], f"has changed at byte {chunk[1]} since it was indexed") from None
                for image in within[chunk]:
                    self._contents[image] = bytes(records[image.offset : image.offset + image.length])

    def _decode(self, image: StoredImage) -> RgbImage:
        content = self._contents[image]
        where = f"at byte {image.chunk[0] or image.offset}"
        if tfrecord.checksum(content) != image.checksum:
            raise damaged(image.shard, f"has changed {where} since it was indexed")
        try:
            pixels = decode_image(content)
        except OSError:
            raise damaged(image.shard, f"holds an unreadable '{image.key}' {where}") from None
        return pixels[..., ::-1] if image.bgr else pixels
