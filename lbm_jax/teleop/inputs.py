"""What the page sends. It sends changes, so a page that falls silent moves nothing. x is forward, y left and z up."""

from typing import Annotated, Literal

import pydantic

from lbm_jax.files.documents import Schema

Side = Literal["right", "left"]
Press = Literal["start", "keep", "discard", "policy", "stop"]
_Bounded = Annotated[float, pydantic.Field(ge=-100, le=100)]


class Motion(Schema):
    move: tuple[_Bounded, _Bounded, _Bounded] = (0, 0, 0)  # Metres.
    turn: tuple[_Bounded, _Bounded, _Bounded] = (0, 0, 0)  # A rotation vector about the fixed axes.
    tracked: bool = False  # It follows the operator's body, so what the robot could not do is still owed.

    @property
    def is_still(self) -> bool:
        return not any((*self.move, *self.turn))


class HandInput(Motion):
    trigger: float | None = pydantic.Field(default=None, ge=0, le=1)
    toggle: bool = False


class Inputs(Schema):
    hands: dict[Side, HandInput] = pydantic.Field(default={})
    head: Motion = Motion()
    feet: dict[Side, tuple[_Bounded, _Bounded]] = pydantic.Field(default={})  # In full strides.
    presses: tuple[Press, ...] = ()
    headset: bool = False
    frames: int = 0  # How many have arrived.

    @property
    def takes_over(self) -> bool:
        """A head that is merely worn does not, and nor does a finger that rests on a trigger."""
        hands = (
            each.tracked or each.toggle or (each.trigger or 0) > 0.2 or not each.is_still
            for each in self.hands.values()
        )
        return any(hands) or bool(self.feet) or not (self.head.tracked or self.head.is_still)
