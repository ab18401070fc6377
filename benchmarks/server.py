"""Loads a real `lbm serve` with 8 clients, while it watches the server's memory and asks for its health.

`added_ms` is one client's round trip less the policy's own time, as a median: the target is under 2. `growth` is the
last quarter's memory over the second's.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil

from lbm_jax import Policy, RemotePolicy

CLIENTS = 8


def added_ms(address: str, observation: dict, requests: int) -> list[float]:
    with RemotePolicy(address) as policy:
        found = []
        for seed in range(requests):
            start = time.perf_counter()
            timing = policy.infer(observation, seed=seed)["server_timing"]
            found.append(1000 * (time.perf_counter() - start) - timing["infer_ms"])
        return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run")
    parser.add_argument("--requests", type=int, default=10_000)
    arguments, for_server = parser.parse_known_args()
    command = [sys.executable, "-m", "lbm_jax", "serve", arguments.run, "--port=0", *for_server]
    opener, megabytes, health = urllib.request.build_opener(urllib.request.ProxyHandler({})), [], []
    with psutil.Popen(command, stdout=subprocess.PIPE, text=True) as server, ThreadPoolExecutor(CLIENTS) as threads:
        try:
            address = (server.stdout.readline() or sys.exit(2)).split()[-1]
            with RemotePolicy(address) as remote:
                observation = Policy.load(arguments.run).example_observation(remote.describe()["embodiment"])
            alone = added_ms(address, observation, 500)
            share = arguments.requests // CLIENTS
            clients = [threads.submit(added_ms, address, observation, share) for _ in range(CLIENTS)]
            while not all(each.done() for each in clients):
                start = time.perf_counter()
                opener.open(f"http{address.removeprefix('ws')}/healthz", timeout=5).close()
                health.append(1000 * (time.perf_counter() - start))
                megabytes.append(server.memory_info().rss / 1e6)
                time.sleep(0.1)
            answered = sum(len(each.result()) for each in clients)
        finally:
            server.terminate()
    quarters = [round(float(np.median(each))) for each in np.array_split(megabytes, 4)]
    report = {"added_ms": statistics.median(alone), "answered": answered, "growth": quarters[3] / quarters[1]}
    print(json.dumps(report | {"megabytes": quarters, "health_checks": len(health), "slowest_health_ms": max(health)}))


if __name__ == "__main__":
    main()
