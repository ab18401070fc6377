"""lbm_450m in closed loop on `atlas`, and its fine-tune for `solo` with LoRA. Each has one training seed."""

import large
import report
from lab import Lab, at_once
from protocol import learn, open_lab

PRETRAINING = {"steps": 1100, "batch_size": 64, "microbatch": 64, "optimizer.learning_rate": 8e-4, "save_minutes": 25}
FINETUNING = large.ON_A_CPU | large.SCRIPTED | {"steps": 400, "optimizer.learning_rate": 1e-3, "save_minutes": 0}


def figure(rates: report.Rates):
    return report.mean(rates["atlas"])


def main(lab: Lab) -> None:
    keys = large.PRETRAINING | PRETRAINING | {"mixture": large.source(lab, "atlas")}
    run = learn(lab, "lbm_450m", ["train", "lbm_450m"], keys)

    def finetuned() -> dict[str, dict]:
        command = "finetune", large.source(lab, "solo", episodes=200, stride=2), "--from", run, "--mode", "lora"
        return large.tested(lab, {"solo, with LoRA": (learn(lab, "lora", command, FINETUNING),)})

    solo, atlas = at_once(lambda test: test(), [finetuned, lambda: large.tested(lab, {"atlas": (run,)})])
    report.publish(lab, "lbm_450m_success", atlas | solo, figure, plot=None)


if __name__ == "__main__":
    main(open_lab(__doc__))
