"""Drives a stand-in at `pick_place` through `lbm serve` and the executor, by the wall clock, and counts held steps.

The simulator and the server share this machine's cores. `rate_vs_robot` shows whether the control loop kept its rate.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time

import numpy as np

from lbm_jax import ChunkExecutor, RemotePolicy
from lbm_jax.evaluation.log import Protocol
from lbm_jax.evaluation.stand_in_scene import StandInScene
from lbm_jax.sim.world import fill_preview


class TimedPolicy(RemotePolicy):
    def __init__(self, address: str) -> None:
        super().__init__(address)
        self.seconds = []

    def infer(self, *arguments, **keys):
        start = time.perf_counter()
        answer = super().infer(*arguments, **keys)
        self.seconds.append(time.perf_counter() - start)
        return answer


def play(scene: StandInScene, executor: ChunkExecutor, episode: int) -> tuple[list[bool], float]:
    """Returns whether each step was held, and the seconds after the first step, which waits for its chunk."""
    scene.start(episode)
    executor.reset()
    held, times, due = [], [], 0.0
    while not scene.is_over():
        action = executor.step({"images": scene.images(), "state": scene.state(), "prompt": scene.prompt()})
        times.append(time.monotonic())
        held.append(executor.holding is not None)
        scene.step(fill_preview(np.vstack([action, executor.upcoming(scene.preview_steps - 1)]), scene.preview_steps))
        due = max(due, times[-1] - 0.5 / executor.rate_hz) + 1 / executor.rate_hz
        time.sleep(max(0, due - time.monotonic()))
    return held, times[-1] - times[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run")
    parser.add_argument("--embodiment", default="atlas")
    parser.add_argument("--episodes", type=int, default=10)
    parser.add_argument("--latency", type=float, default=0.8, help="the executor's first guess, in seconds")
    arguments = parser.parse_args()
    scene = StandInScene(arguments.embodiment, "pick_place", Protocol())
    command = [
        sys.executable,
        "-m",
        "lbm_jax",
        "serve",
        arguments.run,
        "--port=0",
        "--embodiment",
        arguments.embodiment,
    ]
    held, seconds, successes = [], 0.0, 0
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            with TimedPolicy((server.stdout.readline() or sys.exit(2)).split()[-1]) as policy:
                executor = ChunkExecutor(policy, latency=arguments.latency)
                for episode in range(arguments.episodes):
                    own, duration = play(scene, executor, episode)
                    held += own
                    seconds += duration
                    successes += scene.outcome().succeeded
        finally:
            server.terminate()
    report = {"episodes": arguments.episodes, "successes": successes, "steps": len(held), "held_steps": sum(held)}
    report["rate_vs_robot"] = (len(held) - arguments.episodes) / seconds / scene.rate_hz
    report["latency"] = {"median": statistics.median(policy.seconds), "longest": max(policy.seconds)}
    print(json.dumps(report))


if __name__ == "__main__":
    main()
