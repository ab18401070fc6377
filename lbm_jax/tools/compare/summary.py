"""The findings as JSON, as tables and in words, for both the terminal and the page."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from scipy import stats

from lbm_jax.evaluation.results import wilson
from lbm_jax.tools.compare.analysis import Comparison, Section, compact_letters
from lbm_jax.tools.compare.trials import Entry, printable

Table = tuple[list[str], list[list[str]]]

KINDS = {"log": "simulated", "counts": "simulated, counts only", "csv": "from a CSV"}


@dataclasses.dataclass(frozen=True)
class Rate:
    """Holds one policy's success rate. Its fields are keys of `lbm compare --json`."""

    policy: str
    episodes: int
    successes: int
    interval: tuple[float, float]  # Wilson's at 95%, as `lbm eval` gives.
    posterior: tuple[int, int]  # The Beta's parameters, from a uniform prior.
    credible_interval: tuple[float, float]  # The posterior's central 95%.
    letters: str


def ranked_rates(section: Section) -> list[Rate]:
    """Returns each policy's success rate in a section, the best first."""
    outcomes = {
        entry.name: [each for case in section.cases for each in entry.cases[case].succeeded]
        for entry in section.entries
    }
    ranked = sorted(outcomes, key=lambda name: -sum(outcomes[name]) / len(outcomes[name]))
    rates = []
    for name, letters in compact_letters(ranked, [c.policies for c in section.comparisons if c.better]).items():
        total = len(outcomes[name])
        wins = sum(outcomes[name])
        posterior = wins + 1, total - wins + 1
        credible = stats.beta.interval(0.95, *posterior)
        rates.append(Rate(name, total, wins, wilson(wins, total), posterior, _floats(*credible), letters))
    return rates


def _floats(low: float, high: float) -> tuple[float, float]:
    return float(low), float(high)


@dataclasses.dataclass(frozen=True)
class Summary:
    """Presents a finished comparison as JSON, tables and sentences."""

    entries: Sequence[Entry]
    sections: Sequence[Section]
    alpha: float
    budget: int | None
    warnings: Sequence[str]

    def as_json(self) -> dict[str, Any]:
        """Returns what `lbm compare --json` prints."""
        results = [
            {
                "embodiment": None if section.pooled else section.cases[0][0],
                "task": None if section.pooled else section.cases[0][1],
                "pooled": section.pooled,
                "rates": list(map(dataclasses.asdict, ranked_rates(section))),
                "comparisons": list(map(dataclasses.asdict, section.comparisons)),
            }
            for section in self.sections
        ]
        policies = [{"name": each.name, "kind": each.kind, "source": str(each.source)} for each in self.entries]
        return {"policies": policies, "alpha": self.alpha, "results": results, "warnings": list(self.warnings)}

    def sources(self) -> Table:
        """Returns the table of where each policy's trials came from."""
        rows = [[each.name, KINDS[each.kind], printable(str(each.source))] for each in self.entries]
        return ["Policy", "Trials", "Read from"], rows

    def rates(self, section: Section) -> Table:
        """Returns the table of a section's success rates."""
        rows = [
            [
                rate.policy,
                rate.letters,
                f"{rate.successes}/{rate.episodes}",
                f"{rate.successes / rate.episodes:.0%}",
                "{:.1%} to {:.1%}".format(*rate.credible_interval),
            ]
            for rate in ranked_rates(section)
        ]
        return ["Policy", "Letters", "Success", "Rate", "95% credible"], rows

    def tests(self, section: Section) -> Table:
        """Returns the table of a section's pairwise tests."""
        rows = [
            [" vs ".join(each.policies), each.test, _verdict(each), _p(each.p_value), _p(each.adjusted_p_value)]
            for each in section.comparisons
        ]
        return ["Policies", "Test", "Verdict", "p", "Corrected p"], rows

    def method(self) -> list[str]:
        """Returns sentences that explain the tests and their correction."""
        if not (count := sum(len(section.comparisons) for section in self.sections)):
            return ["No two policies have the same robot and task, so nothing is tested."]
        family = (
            f"{'Bonferroni' if self.budget else 'Holm'}'s correction covers all {count} tests here as one family. "
            if count > 1
            else "There is one test, so nothing to correct. "
        )
        return [
            f"The tests are sequential, with a budget of {self.budget} a policy and case. Look as often as you like."
            if self.budget
            else "The tests are exact, for a number of trials fixed beforehand. To look as you go, use --sequential.",
            f"{family}The chance of any false difference is at most {100 * self.alpha:g}%.",
            "Policies that share a letter were not told apart, which does not show that they are equal.",
        ]


def _verdict(comparison: Comparison) -> str:
    pairs = f"{comparison.after} trial{'s' * (comparison.after != 1)} of each"
    return {
        None: f"{comparison.better} is better" if comparison.better else "no difference found",
        "stop": f"stop: {comparison.better} is better, after {pairs}",
        "go_on": f"go on: undecided after {pairs}",
        "budget_spent": f"no difference found within the budget, after {pairs}",
    }[comparison.decision]


def _p(value: float) -> str:
    return f"{value:.4f}" if value >= 0.0001 else "<0.0001"
