"""ROS 2 bags in MCAP or SQLite. Each bag is an episode, whose topics are sampled at one rate.

A step takes the last message of each topic that had been received by then. A header's stamp is earlier than that, but
the robot's program could not have had the message at that time.
"""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pydantic
from jaxtyping import Int
from rosbags.highlevel import AnyReader
from rosbags.typesys import Stores, get_typestore

from lbm_jax.data.datasets.encoding import Frames
from lbm_jax.data.datasets.foreign import ABOUT, LANGUAGE, MAX_STEPS, IncompleteEpisode, reading
from lbm_jax.data.sources.spec import Some
from lbm_jax.errors import LbmError, suggest
from lbm_jax.io.schema import Document, Key, Schema, load_yaml
from lbm_jax.robot.embodiment import Rate
from lbm_jax.tools.importers.origin import Features, Origin, OriginEpisode

_NANOSECONDS = 10**9
_COMPRESSED = "sensor_msgs/msg/CompressedImage"
_RAW = "sensor_msgs/msg/Image"
_TEXT = "std_msgs/msg/String"
_JOINTS = "sensor_msgs/msg/JointState"
_NO_VALUES = "header", "layout", "__msgtype__"
# The type of a pixel's values, their number, and which of them are red, green and blue.
_ENCODINGS = {
    "rgb8": ("u1", 3, [0, 1, 2]),
    "bgr8": ("u1", 3, [2, 1, 0]),
    "rgba8": ("u1", 4, [0, 1, 2]),
    "bgra8": ("u1", 4, [2, 1, 0]),
    "mono8": ("u1", 1, [0, 0, 0]),
    "rgb16": ("u2", 3, [0, 1, 2]),
    "bgr16": ("u2", 3, [2, 1, 0]),
}
_SHORT_FORM = pydantic.BeforeValidator(lambda value: {"topic": value} if isinstance(value, str) else value)


class Topic(Schema):
    """Says which topic gives a feature, and which of its values."""

    topic: str
    field: str = ""  # Such as `pose.position`. By default a JointState's `position`, or else all the numbers.
    joints: Some[str] = ()  # Of a JointState. By default all that the first bag has, in the order of its messages.
    max_age_seconds: pydantic.PositiveFloat = 0.5  # A longer silence makes the episode unusable. Text never ages.
    initial: tuple[float, ...] = ()  # The values until the first message, for a topic that is sent only on a change.


class TopicsFile(Document):
    """Holds the `--topics` file, which chooses a bag's features and their rate."""

    rate_hz: Rate
    features: dict[str, Annotated[Topic, _SHORT_FORM]] = pydantic.Field(min_length=1)
    instruction: str = ""  # Until a topic gives another.
    max_trim_seconds: pydantic.NonNegativeFloat = 2.0  # What either end of a bag may lose while a topic is absent.


@dataclasses.dataclass(frozen=True)
class _Plan:
    file: Path
    spec: TopicsFile
    features: dict[str, Topic]  # With each JointState's joints.
    texts: set[str]  # The features that are text.


def list_bags(root: Path, bags: Sequence[Path], topics: Path | None) -> Origin:
    """Lists an episode for each bag. `topics` is the file that chooses the features."""
    if not topics:
        with _opened(bags[0]) as reader:
            listed = ", ".join(sorted(f"{name} ({each.msgtype})" for name, each in reader.topics.items()))
        raise LbmError(f"{bags[0]} is a bag. Pass --topics FILE, as docs/importing.md shows. It has: {listed:.2000}.")
    spec = load_yaml(topics, TopicsFile)
    plan = _Plan(topics, spec, dict(spec.features), set())
    origin = Origin(rate_hz=spec.rate_hz, topics=spec.model_dump(mode="json", exclude_defaults=True))
    unseen = dict(spec.features)
    known: set[str] = set()
    for bag in itertools.takewhile(lambda _: unseen, bags):
        with contextlib.suppress(IncompleteEpisode), _opened(bag) as reader:
            known |= set(reader.topics)
            for key in [key for key, each in unseen.items() if next(_messages(reader, each.topic), None)]:
                if names := _fix_columns(plan, key, reader):
                    origin.column_names[key] = names
                del unseen[key]
    for key, wanted in unseen.items() if known else ():
        where = Key(topics, ("features", key))
        raise LbmError(
            f"{where}: no bag has a message on '{wanted.topic}'. {suggest(wanted.topic, known - {wanted.topic})}"
        )
    for bag in bags:
        name = bag.relative_to(root).as_posix()
        steps = 1  # Reading the episode names whatever keeps its steps from being counted.
        with contextlib.suppress(IncompleteEpisode), _opened(bag) as reader:
            steps = len(next(iter(_choose_messages(plan, bag, reader).values())))
        origin.episodes.append(OriginEpisode(name, steps, functools.partial(_read, plan, bag, name)))
    return origin


@contextlib.contextmanager
def _opened(bag: Path) -> Iterator[AnyReader]:
    # SQLite bags of Humble and earlier do not hold their messages' definitions.
    with reading(bag), AnyReader([bag], default_typestore=get_typestore(Stores.ROS2_HUMBLE)) as reader:
        yield reader


def _messages(reader: AnyReader, topic: str) -> Iterator[tuple[str, int, bytes]]:
    """Yields the type, time of receipt and content of each message on a topic."""
    connections = [each for each in reader.connections if each.topic == topic]
    for connection, time, content in reader.messages(connections) if connections else ():
        yield connection.msgtype, time, content


def _fix_columns(plan: _Plan, key: str, reader: AnyReader) -> tuple[str, ...]:
    """Checks a feature against a bag that has it, notes its kind and its joints in `plan`, and names its columns."""
    wanted = plan.features[key]
    where = Key(plan.file, ("features", key))
    kind = reader.topics[wanted.topic].msgtype
    messages: Iterator[Any] = (
        reader.deserialize(content, each) for each, _, content in _messages(reader, wanted.topic)
    )
    names: tuple[str, ...] = ()
    if kind == _JOINTS:
        seen = tuple(dict.fromkeys(name for message in messages for name in message.name))
        for joint in set(wanted.joints) - set(seen):
            raise LbmError(f"{where / 'joints'}: '{wanted.topic}' has no joint '{joint}'. {suggest(joint, seen)}")
        names = wanted.joints or seen
        plan.features[key] = wanted.model_copy(update={"joints": names})
    elif wanted.joints:
        raise LbmError(f"{where / 'joints'}: '{wanted.topic}' is a {kind}, and no JointState. Give a 'field' instead.")
    elif kind == _TEXT:
        plan.texts.add(key)
    elif kind not in (_COMPRESSED, _RAW):
        names = tuple(name for name, _ in _numbers(_field(next(messages), wanted.field, where), ""))
    if wanted.initial and len(wanted.initial) != len(names):
        raise LbmError(f"{where / 'initial'}: the feature has {len(names)} numbers. Give as many, or remove the key.")
    return names


def _arrivals(
    plan: _Plan, key: str, bag: Path, reader: AnyReader
) -> list[tuple[Int[np.ndarray, " n"], Int[np.ndarray, " n"]]]:
    """Returns the numbers and times of a topic's messages: for each joint, since several nodes may share a topic."""
    wanted = plan.features[key]
    found: dict[str, list[tuple[int, int]]] = {name: [] for name in wanted.joints or [wanted.topic]}
    for number, (kind, time, content) in enumerate(_messages(reader, wanted.topic)):
        message: Any = reader.deserialize(content, kind) if wanted.joints else None
        for name in found.keys() & message.name if message else found:
            found[name].append((time, number))
    for name in (name for name in found if not (found[name] or wanted.initial or key in plan.texts)):
        raise IncompleteEpisode(bag, f"has no message for '{name}'")
    return [tuple(np.array(sorted(each), np.int64).reshape(-1, 2).T[::-1]) for each in found.values()]


def _choose_messages(plan: _Plan, bag: Path, reader: AnyReader) -> dict[str, Int[np.ndarray, "steps parts"]]:
    """Returns the message that each step takes, by feature. Steps run for as long as every topic is there."""
    arrivals = {key: _arrivals(plan, key, bag, reader) for key in plan.features}
    ticks = _ticks(plan, bag, {key: [times for _, times in each] for key, each in arrivals.items()})
    chosen = {}
    for key, wanted in plan.features.items():
        columns = []
        for numbers, times in arrivals[key]:
            last = np.searchsorted(times, ticks, side="right") - 1
            age = (ticks[last >= 0] - times[last[last >= 0]]).max(initial=0) / _NANOSECONDS
            if key not in plan.texts and age > wanted.max_age_seconds:
                raise IncompleteEpisode(
                    bag, f"has no message on '{wanted.topic}' for {age:.2f} s, beyond its max_age_seconds"
                )
            columns.append(np.append(numbers, -1)[last])  # -1 is before the first message.
        chosen[key] = np.column_stack(columns)
    return chosen


def _ticks(plan: _Plan, bag: Path, times: Mapping[str, Sequence[np.ndarray]]) -> Int[np.ndarray, " steps"]:
    """Returns each step's time: from when every topic has spoken, until the first falls silent."""
    needed = {key: each for key, each in plan.features.items() if not (each.initial or key in plan.texts)}
    if not needed:
        raise LbmError(
            f"{Key(plan.file, ('features',))}: each is text or has 'initial'. Add one that is sent steadily."
        )
    briefest = min(each.max_age_seconds for each in needed.values())
    firsts = [(part[0], each.topic) for key, each in needed.items() for part in times[key]]
    lasts = [(part[-1], each) for key, each in needed.items() for part in times[key]]
    start, late = max(firsts)
    # A topic that may be silent for long does not end the episode by falling silent.
    end, early = min((time + int((each.max_age_seconds - briefest) * _NANOSECONDS), each.topic) for time, each in lasts)
    for topic, loss, how in (
        (late, start - min(firsts)[0], "first"),
        (early, max(time for time, _ in lasts) - end, "last"),
    ):
        if (seconds := loss / _NANOSECONDS) > plan.spec.max_trim_seconds:
            raise IncompleteEpisode(bag, f"lacks '{topic}' for its {how} {seconds:.1f} s, beyond max_trim_seconds")
    count = int((end - start) / _NANOSECONDS * plan.spec.rate_hz + 1e-6) + 1
    if end < start or count > MAX_STEPS:
        raise IncompleteEpisode(bag, f"has topics that share no time, or more than {MAX_STEPS:,} steps of it")
    return start + np.round(np.arange(count) * _NANOSECONDS / plan.spec.rate_hz).astype(np.int64)


def _read(plan: _Plan, bag: Path, name: str) -> Features:
    yield f"{ABOUT}file_path", name
    with _opened(bag) as reader:
        chosen = _choose_messages(plan, bag, reader)
        if LANGUAGE not in plan.features:
            yield LANGUAGE, plan.spec.instruction
        for key, wanted in plan.features.items():
            where = Key(plan.file, ("features", key))
            kind = reader.topics[wanted.topic].msgtype if wanted.topic in reader.topics else None
            steps = chosen[key]
            messages = _chosen_messages(reader, wanted.topic, steps)
            if kind in (_COMPRESSED, _RAW):
                yield key, Frames(_images(bag, messages, steps[:, 0], where))
            elif key in plan.texts:
                texts = {number: message.data for number, message in messages}
                yield key, [texts.get(number, plan.spec.instruction) for number in steps[:, 0].tolist()]
            elif wanted.joints:
                values = {number: _by_joint(message, wanted.field or "position", where) for number, message in messages}
                values[-1] = dict(zip(wanted.joints, wanted.initial, strict=False))
                yield (
                    key,
                    [[values[n][joint] for n, joint in zip(row, wanted.joints, strict=True)] for row in steps.tolist()],
                )
            else:
                rows = {
                    n: [each for _, each in _numbers(_field(message, wanted.field, where), "")]
                    for n, message in messages
                }
                yield key, [rows.get(number, wanted.initial) for number in steps[:, 0].tolist()]


def _chosen_messages(reader: AnyReader, topic: str, chosen: np.ndarray) -> Iterator[tuple[int, Any]]:
    wanted = set(chosen.ravel().tolist())
    for number, (kind, _, content) in enumerate(_messages(reader, topic)):
        if number in wanted:
            yield number, reader.deserialize(content, kind)


def _images(
    bag: Path, messages: Iterator[tuple[int, Any]], steps: Int[np.ndarray, " steps"], where: Key
) -> Iterator[Any]:
    held: dict[int, Any] = {}
    with reading(bag):
        for number in steps.tolist():
            while number not in held:
                held.update([next(messages)])
            yield _image(held[number], where)
            held = {each: message for each, message in held.items() if each >= number}


def _image(message: Any, where: Key) -> Any:
    """Returns a compressed image's bytes, or a raw image's RGB pixels.

    A compressed image is an ordinary file, whatever order of channels its `format` says that it was made from.
    """
    if not hasattr(message, "encoding"):
        return message.data.tobytes()
    if message.encoding not in _ENCODINGS:
        raise LbmError(
            f"{where}: the encoding '{message.encoding:.40}' is not one of {', '.join(_ENCODINGS)}. Remove it."
        )
    kind, channels, colours = _ENCODINGS[message.encoding]
    dtype = np.dtype(kind).newbyteorder(">" if message.is_bigendian else "<")
    rows = message.data.reshape(message.height, message.step)[:, : message.width * channels * dtype.itemsize]
    return np.ascontiguousarray(rows).view(dtype).reshape(message.height, -1, channels)[..., colours].astype(kind)


def _by_joint(message: Any, field: str, where: Key) -> dict[str, float]:
    values = _field(message, field, where)
    if len(values) != len(message.name):
        raise LbmError(
            f"{where}: a message has {len(values)} values of '{field}' for {len(message.name)} joints. Name another."
        )
    return dict(zip(message.name, values, strict=True))


def _field(message: Any, path: str, where: Key) -> Any:
    for name in filter(None, path.split(".")):
        known = [each.name for each in dataclasses.fields(message)] if dataclasses.is_dataclass(message) else []
        if isinstance(message, list) and name.isdecimal() and int(name) < len(message):
            message = message[int(name)]
        elif name in known:
            message = getattr(message, name)
        else:
            raise LbmError(
                f"{where / 'field'}: the message has no '{name}'. {suggest(name, set(known) - set(_NO_VALUES))}"
            )
    return message


def _numbers(value: Any, name: str) -> Iterator[tuple[str, float]]:
    """Yields all the numbers within a message, each with its name."""
    if dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            if field.name not in _NO_VALUES and not field.name.isupper():
                yield from _numbers(getattr(value, field.name), f"{name}_{field.name}".lstrip("_"))
    elif isinstance(value, list | np.ndarray):
        for number, each in enumerate(value):
            yield from _numbers(each, f"{name or 'value'}_{number}")
    elif not isinstance(value, str):
        yield name or "value", float(value)
