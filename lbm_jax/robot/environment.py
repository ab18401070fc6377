"""The `gymnasium` key of an embodiment: which environments to evaluate in, and where they keep each input."""

from typing import Annotated, Self

import pydantic

from lbm_jax.files.documents import YES_OR_NO, KeyProblem, Schema


class Reading(Schema):
    key: str = ""  # In the observation. One that is a single array has none.
    slice: tuple[int, int] | None = None


class EnvironmentTask(Schema):
    prompt: str
    id: str = ""
    kwargs: Annotated[dict[str, pydantic.JsonValue], YES_OR_NO] = pydantic.Field(default={})


class Environment(Schema):
    id: str = ""
    kwargs: Annotated[dict[str, pydantic.JsonValue], YES_OR_NO] = pydantic.Field(default={})
    images: dict[str, str] = pydantic.Field(default={})
    state: dict[str, Reading] = pydantic.Field(default={})
    success: str = "is_success"
    max_steps: pydantic.PositiveInt | None = None
    tasks: dict[str, EnvironmentTask] = pydantic.Field(min_length=1)

    @pydantic.model_validator(mode="after")
    def _check_ids(self) -> Self:
        if not self.id and not all(task.id for task in self.tasks.values()):
            raise KeyProblem("id", problem="a task has no environment. Add an id here, or to each task")
        return self
