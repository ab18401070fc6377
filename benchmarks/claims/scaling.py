"""The fine-tune for `pick_place` of `data_efficiency`, after pretraining for the same steps on four sizes of data."""

import functools

import numpy as np
import plots
import report
import transfer
from lab import Lab, at_once
from protocol import open_lab

SIZES = {count: f"{count} of each task" for count in (3, 10, 32, transfer.MOST)}
STEPS = 4000
SCENES = 4000  # Those from 3000 on showed that 2,000 steps gain nothing from the largest size.


def figure(rates: report.Rates):
    return np.transpose([report.mean(rates[name]) for name in SIZES.values()])


def main(lab: Lab) -> None:
    side = functools.partial(transfer.side, lab, tasks=["pick_place"], pretraining_steps=STEPS, scenes=SCENES)
    tuned = side().tune()
    measured = at_once(lambda size: side(pretraining=size).measure(tuned), SIZES)
    plot = functools.partial(plots.curves, "Pretraining demonstrations of each other task", {"fine-tuned": SIZES})
    report.publish(lab, "scaling", dict(zip(SIZES.values(), measured, strict=True)), figure, plot=plot)


if __name__ == "__main__":
    main(open_lab(__doc__))
