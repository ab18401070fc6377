"""A sweep's results as tables of text, for the terminal and the page."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Table(NamedTuple):
    headings: list[str]
    rows: list[list[str]]
    text_columns: int = 1


def ranking(results: Mapping[str, Any]) -> Table:
    rows, groups = results["ranking"], list(results["effects"])
    keys = list(dict.fromkeys(key for row in rows for key in row["config"]))
    noisy = results["seed_noise"] is not None
    cells = [
        [
            *(str(row["trial"]), row["label"]),
            _number(row["score"]) if row["state"] == "complete" else row["state"],
            *[_number(row["seed_noise"], 2)] * noisy,
            *(_share(row["shares"].get(name)) for name in groups),
            *(str(row["config"].get(key, "-")) for key in keys),
        ]
        for row in rows
    ]
    return Table(["Trial", "Label", results["measure"], *["Seeds' SD"] * noisy, *groups, *keys], cells, 2)


def noise(results: Mapping[str, Any]) -> str:
    sentences = []
    if results["seed_noise"] is not None:
        sentences.append(f"{results['measure']} {results['seed_noise']:.2g} in the search")
    if (test := results["confirmation"]) and test["seed_noise"] is not None:
        sentences.append(f"{test['measure']} {test['seed_noise']:.2g} in the confirmation")
    if not sentences:
        return "The noise between seeds was not measured. Raise budget.seeds to see it."
    return f"Standard deviation between seeds: {', and '.join(sentences)}."


def confirmation(test: Mapping[str, Any]) -> Table:
    rows = [
        [str(seed), _number(a), _number(b)]
        for seed, a, b in zip(test["seeds"], test["winner"], test["baseline"], strict=True)
    ]
    return Table(["Fresh seed", f"Trial {test['trial']}", "Baseline"], rows)


def effects(results: Mapping[str, Any]) -> Table:
    def cells(end: Mapping[str, Any]) -> list[str]:
        return [_share(end["share"]), "-" if end["change"] is None else f"{end['change']:+.3g} ({end['method']})"]

    rows = [[name, *cells(each["least"]), *cells(each["most"])] for name, each in results["effects"].items()]
    return Table(["Source or group", "Least share", "Change there", "Greatest share", "Change there"], rows)


def shares(results: Mapping[str, Any]) -> Table:
    rows = {row["trial"]: row for row in results["ranking"]}
    baseline, best = (rows.get(number, {}).get("realised", {}) for number in (0, results["best_trial"]))
    cells = [
        [
            name,
            *(
                _share(each.get(name), 2)
                for each in (results["baseline_weights"], baseline, results["best_weights"], best)
            ),
        ]
        for name in results["baseline_weights"]
    ]
    return Table(["Source", "Baseline", "Realised", "Best", "Realised"], cells)


def _number(value: float | None, digits: int = 4) -> str:
    return "-" if value is None else f"{value:#.{digits}g}"


def _share(value: float | None, decimals: int = 1) -> str:
    return "-" if value is None else f"{value:.{decimals}%}"
