"""Reads MP4 videos: matches frames to an episode's rows, and decodes single frames from their packets."""

import base64
import collections
import dataclasses
import functools
import threading
import zlib
from collections.abc import Hashable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
from av.video.reformatter import VideoReformatter
from jaxtyping import Float, Int

from lbm_jax.data.datasets.foreign import IncompleteEpisode, reading
from lbm_jax.data.datasets.image_reader import ByteRange, ImageReader, StoredImage, damaged
from lbm_jax.io import storage
from lbm_jax.io.schema import read_json
from lbm_jax.io.storage import Location
from lbm_jax.robot.codec import RgbImage

PACKETS_FILE = "packets.npy"
VIDEOS_FILE = "videos.json"

# A row for each packet, in the order of decoding. `back` counts the rows back to the keyframe that its frame needs.
PACKET = np.dtype([("offset", "i8"), ("size", "i4"), ("crc", "u4"), ("back", "i4"), ("video", "i4")])

_TOLERANCE = 0.4  # In steps. Under a half, so that a neighbour never stands in for an absent frame.
_threads = threading.local()


class Stream(NamedTuple):
    """Holds what a decoder needs to know before the first packet."""

    decoder: str
    extradata: str  # In base 64.
    height: int
    width: int


class Video(NamedTuple):
    """Holds a video's packets and frame times, as `scan_video` lists them."""

    stream: Stream
    packets: np.ndarray  # Of the type `PACKET`.
    shown: Int[np.ndarray, " frames"]  # The packet of each frame, in presentation order.
    times: Float[np.ndarray, " frames"]  # In seconds.


@dataclasses.dataclass(frozen=True)
class Clip:
    """Locates an episode within a video. Everything but the file is only what the metadata claims."""

    path: Location
    stamp: storage.Stamp
    span: tuple[float, float] | None = None  # Its start and end in seconds, where the video holds several episodes.
    next_start: float = np.inf  # The start of the video's next episode.
    rows_before: int = 0  # The rows of the video's earlier episodes.
    rows_in_all: int = 0
    last_end: float = 0  # Where the video's last episode ends.


@functools.lru_cache(maxsize=16)
def scan_video(path: Location, stamp: storage.Stamp) -> Video:
    """Lists a video's packets, and decodes none of them."""
    # Without a format, FFmpeg would follow a playlist that is named like a video.
    with reading(path), storage.open_stream(path) as file, av.open(file, "r", "mp4") as container:
        stream = container.streams.video[0]
        context = stream.codec_context
        found = [
            (packet.pos, packet.size, zlib.crc32(packet), packet.pts, packet.is_keyframe, packet.is_discard)
            for packet in container.demux(stream)
            if packet.size and not packet.is_corrupt
        ]
        offsets, sizes, crcs, ticks, is_key, is_hidden = np.array(found, np.int64).reshape(-1, 6).T
        times = ticks * float(stream.time_base or 0)
        extradata = base64.b64encode(context.extradata or b"").decode()
        described = Stream(context.name, extradata, context.height, context.width)
    rows = np.arange(len(found))
    keyframes = np.union1d(0, np.flatnonzero(is_key))[: len(rows)]
    latest = np.searchsorted(keyframes, rows, side="right") - 1
    latest -= (ticks < ticks[keyframes[latest]]) & (latest > 0)  # In an open GOP, such a frame needs the one before.
    packets = np.zeros(len(rows), PACKET)
    for name, values in (("offset", offsets), ("size", sizes), ("crc", crcs), ("back", rows - keyframes[latest])):
        packets[name] = values
    shown = rows[is_hidden == 0]  # An edit list hides the frames before a cut.
    shown = shown[np.argsort(ticks[shown], kind="stable")]
    return Video(described, packets, shown, times[shown])


def match_rows(clip: Clip, video: Video, times: Float[np.ndarray, " rows"], rate_hz: float) -> Int[np.ndarray, " rows"]:
    """Returns the packet of each row's frame: by position if the counts agree, and otherwise the nearest in time.

    Recorders write one frame a row at the nominal rate, while the rows' timestamps may come from a real clock.
    """
    tolerance = _TOLERANCE / rate_hz
    stretches = list(_stretches(clip, video, len(times), rate_hz))
    for first, end in stretches:
        if end - first == len(times):
            return video.shown[first:end]
    first, end = stretches[0]
    frames = video.times[first:end]
    counts = f"It has {len(frames)} frames for {len(times)} rows"
    if not (np.isfinite(times).all() and (np.diff(times) > 0).all()):
        raise IncompleteEpisode(clip.path, f"cannot be matched. {counts}, whose 'timestamp' does not rise")
    wanted = times + (clip.span[0] if clip.span else 0)
    nearest = np.searchsorted((frames[1:] + frames[:-1]) / 2, wanted)
    misses = np.abs(frames[nearest] - wanted) > tolerance if len(frames) else np.ones(len(times), bool)
    if misses.any():
        step = int(misses.argmax())
        raise IncompleteEpisode(clip.path, f"has no frame at {wanted[step]:.3f} s, for step {step}. {counts}")
    return video.shown[first + nearest]


def _stretches(clip: Clip, video: Video, rows: int, rate_hz: float) -> Iterator[tuple[int, int]]:
    """Yields the ranges of frames that may be the episode's, the most trusted first."""
    if not clip.span:
        yield 0, len(video.times)
        return
    bounds = np.array([*clip.span, clip.next_start, clip.last_end]) - _TOLERANCE / rate_hz
    first, end, following, last = np.searchsorted(video.times, bounds).tolist()
    # Spans that a real clock gave drift from the video's own times, and so do not end where it does.
    ends_with_video = last == len(video.times) and clip.last_end < video.times.max(initial=0) + 1.5 / rate_hz
    if len(video.times) == clip.rows_in_all and not ends_with_video:
        yield clip.rows_before, min(clip.rows_before + rows, len(video.times))
    yield first, following
    yield first, min(end, following)


def identities(packets: np.ndarray, rows: Int[np.ndarray, " rows"]) -> Int[np.ndarray, "rows 2"]:
    """Returns a length and a checksum for each frame. They cover all the packets that it depends on."""
    crcs = np.ascontiguousarray(packets["crc"])
    starts = rows - packets["back"][rows]
    sums = [zlib.crc32(crcs[start : row + 1].data) for start, row in zip(starts.tolist(), rows.tolist(), strict=True)]
    return np.column_stack([packets["size"][rows], sums]).astype(np.int64)


def decode_frames(path: Location, video: Video, rows: Int[np.ndarray, " rows"]) -> Iterator[RgbImage]:
    """Yields the frames of those packets, which are in presentation order."""
    keyframes = rows - video.packets["back"][rows]
    for wanted in np.split(rows, np.flatnonzero(np.diff(keyframes)) + 1):
        start, needed = _needed(video.packets, wanted.tolist())
        content = storage.read_range(path, *_extent(needed))
        places = (wanted - start).tolist()
        repeats = collections.Counter(places)
        for place, image in _decode(path, video.stream, needed, content, set(places)):
            yield from [image] * repeats[place]


class VideoImages(ImageReader):
    """Reads the packets from a keyframe to the wanted frames in one request. It never opens a container."""

    is_video = True

    def __init__(self, root: Location, entry: Path) -> None:
        self._entry = entry
        self._videos = [(root / name, Stream(*stream)) for name, stream in read_json(entry / VIDEOS_FILE)]

    def group(self, image: StoredImage) -> Hashable:
        return image.offset - int(_packets(self._entry)["back"][image.offset])

    def byte_range(self, group: Sequence[StoredImage]) -> ByteRange:
        _, needed = _needed(_packets(self._entry), [image.offset for image in group])
        return self._videos[needed["video"][0]][0], *_extent(needed)

    def decode(self, group: Sequence[StoredImage], content: bytes) -> Iterable[tuple[int, np.ndarray]]:
        start, needed = _needed(_packets(self._entry), [image.offset for image in group])
        wanted: dict[int, list[int]] = {}
        for number, image in enumerate(group):
            wanted.setdefault(image.offset - start, []).append(number)
        path, stream = self._videos[needed["video"][0]]
        for place, pixels in _decode(path, stream, needed, content, set(wanted)):
            yield from ((number, pixels) for number in wanted[place])


@functools.lru_cache(maxsize=256)  # Each map holds a file open.
def _packets(entry: Path) -> np.ndarray:
    return np.asarray(np.load(entry / PACKETS_FILE, mmap_mode="r", allow_pickle=False))


def _needed(packets: np.ndarray, rows: Sequence[int]) -> tuple[int, np.ndarray]:
    """Returns the row of the frames' keyframe, and the packets from there to the last of them."""
    start = rows[0] - int(packets["back"][rows[0]])
    return start, packets[start : max(rows) + 1]


def _extent(packets: np.ndarray) -> tuple[int, int]:
    offset = int(packets["offset"].min())
    return offset, int((packets["offset"] + packets["size"]).max()) - offset


def _decode(
    path: Location, stream: Stream, packets: np.ndarray, content: bytes, wanted: set[int]
) -> Iterator[tuple[int, RgbImage]]:
    """Yields the position in `packets` and the pixels of each wanted frame."""
    idle = vars(_threads).setdefault("decoders", {})  # Opening a decoder costs as much as a small frame.
    decoder, to_rgb = idle.pop(stream, None) or _open_decoder(stream)
    origin, _ = _extent(packets)
    view = memoryview(content)
    left = set(wanted)
    try:
        for place, (offset, size, crc, *_) in enumerate([*packets.tolist(), (origin, 0, 0)]):
            stored = view[offset - origin : offset - origin + size]
            if zlib.crc32(stored) != crc:
                raise damaged(path, f"has changed at byte {offset} since it was indexed")
            packet = None  # After the last packet, this drains the frames that the decoder holds back.
            if size:
                packet = av.Packet(size)  # Its own buffer has the padding that decoders read into.
                packet.update(stored)  # type: ignore[arg-type]
                packet.pts = place
            if stream.decoder == "h264":  # A frame that no other refers to need not be decoded on the way.
                decoder.skip_frame = "DEFAULT" if place in wanted else "NONREF"
            for frame in decoder.decode(packet):
                if frame.pts in left and not frame.is_corrupt:
                    left.remove(frame.pts)
                    yield frame.pts, to_rgb.reformat(frame, format="rgb24", threads=1).to_ndarray()
    except av.FFmpegError:
        pass
    if left:
        raise IncompleteEpisode(path, f"has a frame at byte {packets['offset'][min(left)]} that cannot be decoded")
    decoder.flush_buffers()
    idle[stream] = decoder, to_rgb
    if len(idle) > 8:
        del idle[next(iter(idle))]


def _open_decoder(stream: Stream) -> tuple[av.VideoCodecContext, VideoReformatter]:
    decoder = av.CodecContext.create(stream.decoder, "r")
    assert isinstance(decoder, av.VideoCodecContext)
    decoder.extradata = base64.b64decode(stream.extradata) or None
    decoder.height = stream.height
    decoder.width = stream.width
    decoder.thread_count = 1  # The cores are busy with other samples.
    return decoder, VideoReformatter()
