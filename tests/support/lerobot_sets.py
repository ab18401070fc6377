"""Writes small LeRobot datasets with the oddities of real ones. A frame shows the number in its row's action."""

import json

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

RATE = 30
CAMERA = "observation.images.top"
ODDITIES = (
    "drifting clock",
    "clock from 1970",
    "no timestamp",
    "no task_index",
    "wrong lengths",
    "short end bounds",
    "spans by the clock",
    "stale file index",
    "wrong chunk",
    "unknown type",
    "absent column",
    "ragged column",
)
CODECS = {
    "open GOP": ("libx264", {"x264-params": "open-gop=1:keyint=8:scenecut=0:b-adapt=0"}),
    "short GOP": ("libx264", {"g": "2"}),
    "HEVC": ("libx265", {"x265-params": "keyint=8:log-level=none:pools=none"}),
}


def frame(number):
    """Eight stripes, one for each bit."""
    bits = np.unpackbits(np.uint8([number]))
    return np.broadcast_to(np.repeat(30 + 190 * bits, 8)[None, :, None], (32, 64, 3)).astype(np.uint8)


def shown(image):
    stripe = image.shape[1] // 8
    return int(np.packbits(image[len(image) // 2, stripe // 2 :: stripe, 1] > 127)[0])


def write_video(path, frames, codec="open GOP"):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as container:
        name, options = CODECS[codec]
        stream = container.add_stream(name, RATE, options, width=64, height=32)
        for image in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image)))
        container.mux(stream.encode())


def write_set(root, lengths=(9, 14, 11), version="v3.0", oddities=(), codec="open GOP", dropped=None, columns=None):
    """`dropped` is an episode whose video lacks its last two frames. `columns` gives more of an episode's columns."""
    is_v3, ends = version == "v3.0", np.cumsum(lengths)
    numbers = [list(range(end - length + 1, end + 1)) for end, length in zip(ends, lengths, strict=True)]
    filmed = [each[:-2] if episode == dropped else each for episode, each in enumerate(numbers)]
    tables = [_table(episode, each, oddities, columns) for episode, each in enumerate(numbers)]
    rows = [
        {"episode_index": episode, "tasks": ["count up"], "length": length + 3 * ("wrong lengths" in oddities)}
        for episode, length in enumerate(lengths)
    ]
    features = {
        "action": {"dtype": "float32", "shape": [2]},
        "observation.state": {"dtype": "float32", "shape": [2]},
        CAMERA: {"dtype": "video", "shape": [32, 64, 3]},
    }
    features |= {"events": {"dtype": "language", "shape": [None]}} if "unknown type" in oddities else {}
    features |= {"observation.effort": {"dtype": "float32", "shape": [2]}} if "absent column" in oddities else {}
    paths = (_write_v3 if is_v3 else _write_v2)(root, tables, filmed, rows, oddities, codec)
    info = {"codebase_version": version, "fps": RATE, "total_episodes": len(lengths), "features": features} | paths
    (root / "meta/info.json").write_text(json.dumps(info))
    return root


def _table(episode, numbers, oddities, more):
    times = np.arange(len(numbers)) / (27.5 if "drifting clock" in oddities else RATE)
    columns = {
        "action": [[float(each), each % 3 / 2] for each in numbers],
        "observation.state": [[float(each - 1), each % 5 / 2] for each in numbers],
        "episode_index": [episode] * len(numbers),
        "timestamp": times + 1.7e9 * ("clock from 1970" in oddities),
        "task_index": [0] * len(numbers),
    }
    columns |= {"events": [[{"kind": "touch"}]] * len(numbers)} if "unknown type" in oddities else {}
    columns |= {"contacts": [[1.0] * (each % 3) for each in numbers]} if "ragged column" in oddities else {}
    kept = {name: each for name, each in columns.items() if f"no {name}" not in oddities}
    return pa.table(kept | (more(numbers) if more else {}))


def _write_table(path, table):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path)


def _write_v2(root, tables, filmed, rows, oddities, codec):
    chunk = "chunk-007" if "wrong chunk" in oddities else "chunk-000"
    for episode, (table, numbers) in enumerate(zip(tables, filmed, strict=True)):
        _write_table(root / f"data/{chunk}/episode_{episode:06d}.parquet", table)
        write_video(root / f"videos/{chunk}/{CAMERA}/episode_{episode:06d}.mp4", map(frame, numbers), codec)
    (root / "meta").mkdir()
    (root / "meta/episodes.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (root / "meta/tasks.jsonl").write_text(json.dumps({"task_index": 0, "task": "count up"}))
    return {
        "data_path": "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
        "video_path": "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
    }


def _write_v3(root, tables, filmed, rows, oddities, codec):
    _write_table(root / "data/chunk-000/file-000.parquet", pa.concat_tables(tables[:-1]))
    _write_table(root / "data/chunk-000/file-001.parquet", tables[-1])
    write_video(root / f"videos/{CAMERA}/chunk-000/file-000.mp4", [frame(n) for each in filmed for n in each], codec)
    edges = np.cumsum([0, *map(len, filmed)]) / (27.5 if "spans by the clock" in oddities else RATE)
    for episode, row in enumerate(rows):
        row |= {
            "data/chunk_index": 0,
            "data/file_index": int(episode == len(rows) - 1 and "stale file index" not in oddities),
            f"videos/{CAMERA}/chunk_index": 0,
            f"videos/{CAMERA}/file_index": 0,
            f"videos/{CAMERA}/from_timestamp": edges[episode],
            f"videos/{CAMERA}/to_timestamp": edges[episode + 1] - ("short end bounds" in oddities) / RATE,
        }
    _write_table(root / "meta/episodes/chunk-000/file-000.parquet", pa.Table.from_pylist(rows))
    _write_table(root / "meta/tasks.parquet", pa.table({"task_index": [0], "__index_level_0__": ["count up"]}))
    return {
        "data_path": "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
        "video_path": "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
    }
