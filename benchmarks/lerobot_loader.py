"""Compares the loader with LeRobot's own, on a LeRobot v2.1 dataset that is repeated to a few GB.

python benchmarks/lerobot_loader.py DATASET --python PYTHON_WITH_LEROBOT

A sample is each camera's image, the state and 48 actions. This loader also resizes to 224 px and normalises, and has
no frame cache. The contenders take turns in one process each, and each figure is the median over the rounds.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import subprocess
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import synthetic

from lbm_jax.data.datasets.image_reader import read_samples
from lbm_jax.data.sources.source import open_source
from lbm_jax.tools.init.draft import write_draft

ROUNDS = 5
SAMPLES = 192
COMPARED_FRAMES = 40


def repeat(origin: Path, folder: Path, gigabytes: float) -> int:
    """Writes a dataset whose videos are links, and returns its frames. It is v3.0, since LeRobot reads no other."""
    info = json.loads((origin / "meta/info.json").read_text())
    cameras = [name for name, each in info["features"].items() if each["dtype"] == "video"]
    originals = [json.loads(line) for line in (origin / "meta/episodes.jsonl").read_text().splitlines()]
    times = max(1, round(gigabytes * 1e9 / sum(path.stat().st_size for path in origin.rglob("*.mp4"))))
    rows = []
    frames = 0
    for number, row in enumerate(originals * times):
        old = {"episode_chunk": 0, "episode_index": row["episode_index"]}
        place = {"chunk_index": number // 1000, "file_index": number % 1000}
        name = "chunk-{chunk_index:03d}/file-{file_index:03d}".format(**place)
        table = pq.read_table(origin / info["data_path"].format(**old))
        for column, values in (("episode_index", [number] * len(table)), ("index", range(frames, frames + len(table)))):
            table = table.set_column(table.column_names.index(column), column, pa.array(values))
        (folder / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(table, folder / f"data/{name}.parquet")
        row = row | {"episode_index": number, "dataset_from_index": frames, "dataset_to_index": frames + len(table)}
        row |= {f"data/{key}": value for key, value in place.items()}
        for camera in cameras:
            link = folder / f"videos/{camera}/{name}.mp4"
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to((origin / info["video_path"].format(video_key=camera, **old)).resolve())
            span = {"from_timestamp": 0.0, "to_timestamp": len(table) / info["fps"]}
            row |= {f"videos/{camera}/{key}": value for key, value in (place | span).items()}
        rows.append(row)
        frames += len(table)
    (folder / "meta/episodes/chunk-000").mkdir(parents=True)
    pq.write_table(pa.Table.from_pylist(rows), folder / "meta/episodes/chunk-000/file-000.parquet")
    tasks = [json.loads(line) for line in (origin / "meta/tasks.jsonl").read_text().splitlines()]
    pq.write_table(pa.Table.from_pylist(tasks), folder / "meta/tasks.parquet")
    info |= {"codebase_version": "v3.0", "total_episodes": len(rows), "total_frames": frames}
    info["data_path"] = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
    info["video_path"] = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
    (folder / "meta/info.json").write_text(json.dumps(info))
    return frames


def draft(folder: Path) -> Path:
    """Every copy is a duplicate of an episode, and none may be held out for that."""
    path = folder.with_suffix(".yaml")
    write_draft(folder, path)
    path.write_text(path.read_text() + "held_out: 0\n")
    synthetic.open_batches(path)
    return path


def private_megabytes(path: Path) -> float:
    """Of a fresh process after some batches. Mapped files do not count, since the system reclaims them."""
    batches = synthetic.open_batches(path)
    for step in range(12):
        batches.training(step)
    memory = psutil.Process().memory_info()
    return round((memory.rss - memory.shared) / 1e6)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("--python", required=True, help="of an environment with lerobot and torchcodec")
    parser.add_argument("--gigabytes", type=float, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ |= {"LBM_CACHE": f"{scratch}/cache", "HF_HOME": f"{scratch}/hub", "HF_HUB_OFFLINE": "1"}
        large = Path(scratch, "large")
        small = Path(scratch, "small")
        frames = repeat(arguments.dataset, large, arguments.gigabytes)
        repeat(arguments.dataset, small, arguments.gigabytes / 10)
        began = time.process_time()
        path = draft(large)
        report = {"frames": frames, "cpu_seconds_to_draft_and_index": round(time.process_time() - began, 1)}
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
            sizes = {"a_tenth": draft(small), "all": path}
            report["memory_mb"] = {name: pool.submit(private_megabytes, each).result() for name, each in sizes.items()}

        batches = synthetic.open_batches(path)
        batches.training(0)
        command = [arguments.python, Path(__file__).with_name("lerobot_loader_baseline.py"), large]
        rounds = []
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as peer:

            def ask(**request: object) -> dict:
                print(json.dumps(request), file=peer.stdin, flush=True)
                return json.loads(peer.stdout.readline())

            chosen = np.random.default_rng(0).integers(frames, size=COMPARED_FRAMES)
            report["lerobot"] = ask(frames=chosen.tolist(), out=f"{scratch}/frames.npz")["version"]
            ours = np.array([list(each.values()) for each in read_samples(open_source(path).images(chosen))], int)
            with np.load(f"{scratch}/frames.npz") as theirs:
                report["largest_pixel_difference"] = {name: int(np.abs(ours - theirs[name]).max()) for name in theirs}
            for number in range(ROUNDS):
                began = time.process_time()
                for step in range(SAMPLES // synthetic.BATCH):
                    batches.training(1 + number * SAMPLES + step)
                rounds.append({"lbm_jax": SAMPLES / (time.process_time() - began)} | ask(samples=SAMPLES))
    report["samples_per_cpu_second"] = {
        name: round(statistics.median(each[name] for each in rounds), 1) for name in rounds[0]
    }
    ratios = [each.pop("lbm_jax") / max(each.values()) for each in rounds]
    print(json.dumps(report | {"vs_lerobot": round(statistics.median(ratios), 2)}, indent=2))


if __name__ == "__main__":
    main()
