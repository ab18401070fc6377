"""Warnings about whatever makes a comparison mean less than it seems to."""

import itertools
from collections.abc import Iterator, Sequence

from scipy.special import comb

from lbm_jax.evaluation.compare.analysis import Section
from lbm_jax.evaluation.compare.names import differing, settings
from lbm_jax.evaluation.compare.trials import Entry, printable, title


def cautions(entries: Sequence[Entry], sections: Sequence[Section], *, sequential: bool) -> list[str]:
    found = [*_conditions(entries), *_coverage(entries, sections), *(_sorted_rows(entries) if sequential else ())]
    return list(map(printable, found))


def _conditions(entries: Sequence[Entry]) -> Iterator[str]:
    logs = [(each, each.log) for each in entries if each.log]
    if keys := differing(entries):
        told = "; ".join(f"{each.name} has {', '.join(settings(each, keys)) or 'the default'}" for each, _ in logs)
        effect = "Only equal seeds give pairs" if keys == ["seed"] else "A difference may come from that"
        yield f"The protocols differ in {', '.join(keys)}: {told}. {effect}."
    for package in sorted({package for _, log in logs for package in log.versions}):
        if len(versions := {log.versions[package] for _, log in logs if package in log.versions}) > 1:
            yield f"The logs come from different versions of {package}: {', '.join(sorted(versions))}."
    for key in sorted({key for _, log in logs for key in log.settings}):
        if len({log.settings.get(key) for _, log in logs}) > 1:
            yield f"The logs differ in {key}. A difference may come from that."
    if len({each.kind == "csv" for each in entries}) > 1:
        yield "Simulated rollouts are set against trials from a CSV. A difference may come from the simulator."


def _coverage(entries: Sequence[Entry], sections: Sequence[Section]) -> Iterator[str]:
    for section in sections:
        if section.pooled:
            sizes = [[len(entry.cases[case].succeeded) for case in section.cases] for entry in entries]
            if len({tuple(round(size / sum(each), 2) for size in each) for each in sizes}) > 1:
                yield "The policies' pooled rates weigh the cases differently. The pooled test allows for that."
            continue
        if missing := [entry.name for entry in entries if section.cases[0] not in entry.cases]:
            yield f"{section.title}: no trials of {', '.join(missing)} have this robot and task, so it is not pooled."
        if unused := [f"{each.unused} in {' vs '.join(each.policies)}" for each in section.comparisons if each.unused]:
            yield f"{section.title}: trials with no partner count in the rates but not the tests: {', '.join(unused)}."


def _sorted_rows(entries: Sequence[Entry]) -> Iterator[str]:
    for entry in entries:
        for case, trials in entry.cases.items():
            outcomes = trials.succeeded
            one_change = sum(a != b for a, b in itertools.pairwise(outcomes)) == 1
            if entry.kind == "csv" and one_change and comb(len(outcomes), sum(outcomes)) > 2000:  # Chance: 1 in 1,000.
                yield (
                    f"{title(case)}: the rows of {entry.name} look sorted by success, which voids the sequential test. "
                    "Put them in the order that they were run."
                )
