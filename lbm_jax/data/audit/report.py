"""Runs every check on every source, and writes one page that needs no other file."""

from pathlib import Path
from typing import Any, get_args

import numpy as np

from lbm_jax.data.access import Access
from lbm_jax.data.audit import conventions, figures
from lbm_jax.data.audit.cameras import camera_faults
from lbm_jax.data.audit.duplicates import duplicates
from lbm_jax.data.audit.findings import Finding, SourceFinding, merge_fixes
from lbm_jax.data.audit.labels import column_labels
from lbm_jax.data.audit.sample import SAMPLE_EPISODES, Steps, sampled_steps
from lbm_jax.data.audit.survey import Survey
from lbm_jax.data.frames import Source
from lbm_jax.data.targets import open_target
from lbm_jax.files import pages
from lbm_jax.progress import progress_bar
from lbm_jax.robot.codec import CodecSettings
from lbm_jax.robot.layout import Part

_LISTED_INSTRUCTIONS = 10


def check(target: str, access: Access, out: Path, settings: CodecSettings) -> list[SourceFinding]:
    pages.check_name(out)
    sources, sections = open_target(target, access), []
    with progress_bar("Checking", len(sources)) as update:
        for source in sources:
            sections.append(_section(source, settings))
            update(len(sections))
    pages.write(out, __package__, target=target, sections=sections, settings=settings, sample=SAMPLE_EPISODES)
    return [SourceFinding.of(each["source"], found) for each in sections for found in each["findings"]]


def find_faults(source: Source, survey: Survey, steps: Steps) -> list[Finding]:
    found = list(survey.findings())
    if len(steps.frames):
        for rule in (
            conventions.absolute_as_delta,
            conventions.far_from_state,
            conventions.inverted_grippers,
            conventions.angle_wraps,
        ):
            found += rule(source, steps)
    return merge_fixes(source, [*found, *camera_faults(source, survey.frozen), *duplicates(source)])


def _section(source: Source, settings: CodecSettings) -> dict[str, Any]:
    survey, steps, embodiment = Survey(source), sampled_steps(source), source.embodiment
    columns = {f"state.{name}": place for name, place in embodiment.state_columns.items()}
    for name, place in embodiment.action_columns.items():
        columns[f"action.{name}"] = slice(embodiment.state_size + place.start, embodiment.state_size + place.stop)
    labels = {f"{part}.{name}": each for part in get_args(Part) for name, each in column_labels(source, part).items()}
    common = 1 + np.argsort(-survey.text_frames[1:], kind="stable")[: np.count_nonzero(survey.text_frames[1:])]
    return {
        "source": source,
        "findings": find_faults(source, survey, steps),
        "samples": figures.contact_sheet(source, settings),
        "plots": figures.action_plots(source, steps) if len(steps.frames) else [],
        "ranges": {
            name: list(zip(labels[name], survey.lowest[place], survey.highest[place], strict=True))
            for name, place in columns.items()
        },
        "instruction_count": len(common),
        "instructions": {survey.texts[row]: int(survey.text_frames[row]) for row in common[:_LISTED_INSTRUCTIONS]},
    }
