"""Tests every two policies in every case that both have, and warns of what makes a comparison mean less."""

import dataclasses
import itertools
import string
from collections.abc import Iterator, Sequence
from typing import Literal

from scipy.special import comb

from lbm_jax.errors import LbmError
from lbm_jax.tools.compare.significance import Evidence, exact_test, holm, sequential_test
from lbm_jax.tools.compare.trials import CaseKey, Entry, differing, printable, settings, title


@dataclasses.dataclass(frozen=True)
class Comparison:
    """Holds the test of two policies. Its fields are keys of `lbm compare --json`."""

    policies: tuple[str, str]
    test: Literal["paired", "unpaired", "partly paired"]
    p_value: float
    adjusted_p_value: float
    better: str | None
    unused: int  # Trials that the test left out for want of a partner.
    decision: Literal["stop", "go_on", "budget_spent"] | None = None
    after: int | None = None  # Pairs of trials.


@dataclasses.dataclass(frozen=True)
class Section:
    """Holds the comparisons of one case, or of several pooled."""

    cases: Sequence[CaseKey]
    entries: Sequence[Entry]
    comparisons: list[Comparison] = dataclasses.field(default_factory=list)

    @property
    def pooled(self) -> bool:
        return len(self.cases) > 1

    @property
    def title(self) -> str:
        """Returns the section's heading."""
        return f"Pooled over {len(self.cases)} cases" if self.pooled else title(self.cases[0])


def analyse(entries: Sequence[Entry], alpha: float, budget: int | None = None) -> list[Section]:
    """Tests every pair of policies in each case, and pooled, with a correction for multiple tests.

    A `budget` of trials for each policy and case selects the sequential test.
    """
    if budget and (counted := next((each for each in entries if each.kind == "counts"), None)):
        raise LbmError(f"--sequential: {counted.source} has only counts, in no order. Name a log, or remove the flag.")
    cases = list(dict.fromkeys(case for entry in entries for case in entry.cases))
    sections = [Section([case], [entry for entry in entries if case in entry.cases]) for case in cases]
    if len(shared := [case for case in cases if all(case in entry.cases for entry in entries)]) > 1:
        sections.append(Section(shared, entries))
    tests = [(section, *pair) for section in sections for pair in itertools.combinations(section.entries, 2)]
    trials = [[(first.cases[case], second.cases[case]) for case in section.cases] for section, first, second in tests]
    if not budget:
        found = list(map(exact_test, trials))
        corrected = holm([each.p_value for each in found])
        for (section, first, second), evidence, adjusted in zip(tests, found, corrected, strict=True):
            section.comparisons.append(_comparison(first, second, evidence, adjusted, adjusted <= alpha))
        return sections
    level = alpha / max(len(tests), 1)  # Bonferroni's, since by Holm's one test's stop would depend on the others.
    for (section, first, second), pairs in zip(tests, trials, strict=True):
        one_clock = first.kind == second.kind == "log" or first.source == second.source
        evidence, after = sequential_test(pairs, level, replay=one_clock, by_start=first.kind == second.kind == "csv")
        stop = evidence.p_value <= level
        spent = after >= budget * len(pairs)
        comparison = _comparison(first, second, evidence, min(1.0, evidence.p_value * len(tests)), stop)
        section.comparisons.append(
            dataclasses.replace(
                comparison, decision="stop" if stop else "budget_spent" if spent else "go_on", after=after
            )
        )
    return sections


def _comparison(first: Entry, second: Entry, evidence: Evidence, adjusted: float, differ: bool) -> Comparison:
    return Comparison(
        (first.name, second.name),
        "unpaired" if not evidence.paired else "partly paired" if evidence.unpaired else "paired",
        evidence.p_value,
        adjusted,
        (first if evidence.lead > 0 else second).name if differ else None,
        evidence.unused,
    )


def compact_letters(ranked: Sequence[str], different: Sequence[tuple[str, str]]) -> dict[str, str]:
    """Returns a compact letter display: two names share a letter exactly if they are not `different`.

    The first name gets `a`.
    """
    groups = {frozenset(ranked)}
    for pair in different:
        split = {group for group in groups if group.issuperset(pair)}
        groups = groups - split | {group - {name} for group in split for name in pair}
        groups = {group for group in groups if not any(group < other for other in groups)}
    ordered = sorted(groups, key=lambda group: sorted(map(ranked.index, group)))
    marks = [string.ascii_lowercase[n % 26] + "'" * (n // 26) for n in range(len(ordered))]
    return {name: "".join(m for m, group in zip(marks, ordered, strict=True) if name in group) for name in ranked}


def cautions(entries: Sequence[Entry], sections: Sequence[Section], *, sequential: bool) -> list[str]:
    """Returns warnings about whatever weakens the comparison, such as differing protocols or missing cases."""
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
