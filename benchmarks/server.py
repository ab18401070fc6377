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

from lbm_jax import RemotePolicy

CLIENTS = 8


def added_ms(address: str, requests: int) -> list[float]:
    with RemotePolicy(address) as policy:
        robot, found = policy.describe(), []
        image = np.zeros((robot["image_size"], robot["image_size"], 3), np.uint8)
        state = {field["name"]: np.arange(field["size"], dtype=np.float32) for field in robot["state"]}
        observation = {"images": dict.fromkeys(robot["cameras"][0], image), "state": state, "prompt": "wave"}
        for seed in range(requests):
            start = time.perf_counter()
            timing = policy.infer(observation, seed=seed)["server_timing"]
            found.append(1000 * (time.perf_counter() - start) - timing["infer_ms"])
        return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--requests", type=int, default=10_000)
    arguments, for_server = parser.parse_known_args()
    command = [sys.executable, "-m", "lbm_jax", "serve", "--port=0", *for_server]
    opener, megabytes, health = urllib.request.build_opener(urllib.request.ProxyHandler({})), [], []
    with psutil.Popen(command, stdout=subprocess.PIPE, text=True) as server, ThreadPoolExecutor(CLIENTS) as threads:
        try:
            address = (server.stdout.readline() or sys.exit(2)).split()[-1]
            alone = added_ms(address, 500)
            clients = [threads.submit(added_ms, address, arguments.requests // CLIENTS) for _ in range(CLIENTS)]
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
