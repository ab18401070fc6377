"""How many demonstrations `solo` needs from scratch, to succeed as often as it does fine-tuned on a few."""

import functools

import numpy as np
import plots
import report
import transfer
from lab import Lab, at_once
from protocol import open_lab

FINE_TUNED = "fine-tuned"
SCRATCH = {count: f"{count} from scratch" for count in (8, 16)}


def figure(rates: report.Rates):
    """Between two counts, success is taken to rise with the logarithm. Outside them, the figure errs low."""
    curves = np.maximum.accumulate([report.mean(rates[name]) for name in SCRATCH.values()]).T
    logs = np.log(list(SCRATCH))
    pairs = zip(report.mean(rates[FINE_TUNED]), curves, strict=True)
    return np.exp([np.interp(wanted, curve, logs, left=-np.inf) for wanted, curve in pairs]) / transfer.FEW


def main(lab: Lab) -> None:
    scratch = functools.partial(transfer.side, lab, scratch=True)
    ways = transfer.side(lab), scratch(16)
    tuned, tuned_scratch = at_once(lambda way: way.tune(), ways)
    points = {FINE_TUNED: (ways[0], tuned)} | {name: (scratch(count), tuned_scratch) for count, name in SCRATCH.items()}
    sides = dict(zip(points, at_once(lambda point: point[0].measure(point[1]), points.values()), strict=True))
    lines = {FINE_TUNED: {transfer.FEW: FINE_TUNED}, "from scratch": SCRATCH}
    plot = functools.partial(plots.curves, "Demonstrations of each task", lines)
    report.publish(lab, "data_efficiency", sides, figure, plot=plot)


if __name__ == "__main__":
    main(open_lab(__doc__))
