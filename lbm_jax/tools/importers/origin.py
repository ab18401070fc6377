"""What each format's importer gives: a list of episodes that can each be read alone, in any process."""

import dataclasses
from collections.abc import Callable, Generator
from typing import Any

from lbm_jax.io.storage import Location

# Keys and values. A value is valid until the next is asked for, and a camera is not read unless it is iterated.
Features = Generator[tuple[str, Any], None, None]


@dataclasses.dataclass(frozen=True)
class OriginEpisode:
    """Describes one episode of another program's dataset. `read` yields its features."""

    id: str
    steps: int
    read: Callable[[], Features]


@dataclasses.dataclass
class Origin:
    """Describes another program's dataset: its episodes, what is missing, and what is known of its recording."""

    episodes: list[OriginEpisode] = dataclasses.field(default_factory=list)
    missing: dict[str, Location] = dataclasses.field(default_factory=dict)  # An absent file, by episode.
    left_out: dict[str, str] = dataclasses.field(default_factory=dict)  # The reason for each feature.
    rate_hz: float | None = None
    action_shift: int = 0
    topics: dict[str, Any] | None = None  # What was chosen of a ROS bag.
    column_names: dict[str, tuple[str, ...]] = dataclasses.field(default_factory=dict)
