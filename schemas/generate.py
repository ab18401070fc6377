"""Writes robot.schema.json from the source file's types, with the meanings of its keys from the docs' tables."""

import json
import re
from pathlib import Path

from lbm_jax.data.sources.spec import SourceSpec
from lbm_jax.io.builtin import ROBOT_SCHEMA

DOCS = Path(__file__).parents[1] / "docs"
# The page and the heading whose tables explain each type's keys.
SECTIONS = {
    "SourceSpec": ("data", "Source", "Filters"),
    "FieldMapping": ("data", "Fields"),
    "Embodiment": ("data", "Embodiment"),
    "Field": ("data", "Its fields"),
    "ActionField": ("data", "Its fields"),
    "FinetuneSpec": ("finetuning", "What is trained"),
}


def meanings(page: str, *headings: str) -> dict[str, str]:
    sections = dict(part.split("\n", 1) for part in re.split(r"\n#+ ", (DOCS / f"{page}.md").read_text()))
    rows = (
        row for heading in headings for row in re.findall(r"^\| (`.*?) \| (?:.* \| )?(.*) \|$", sections[heading], re.M)
    )
    return {
        key: re.sub(r"\[([^]]+)\]\(.*?\)", r"\1", text) for keys, text in rows for key in re.findall(r"`(\w+)`", keys)
    }


def generate() -> str:
    schema = SourceSpec.model_json_schema()
    for name, each in (schema["$defs"] | {"SourceSpec": schema}).items():
        if "properties" not in each:  # Any value.
            continue
        each["additionalProperties"], texts = False, meanings(*SECTIONS[name]) if name in SECTIONS else {}
        for key, whole in each["properties"].items():
            value = {word: part for word, part in whole.items() if word not in ("title", "default")}
            if key not in each.get("required", ()):  # A key may be left empty.
                options = value.get("anyOf", [value])
                value = {"anyOf": options if {"type": "null"} in options else [*options, {"type": "null"}]}
            each["properties"][key] = value | ({"description": texts[key]} if key in texts else {})
    head = {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "An lbm-jax robot or source file"}
    return json.dumps(head | schema | head, indent=1) + "\n"


if __name__ == "__main__":
    ROBOT_SCHEMA.write_text(generate())
