"""A damaged entry of any kind is built again."""

import os
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import pytest

from lbm_jax.data.fitting import fit_codec
from lbm_jax.data.mixture import open_mixture
from lbm_jax.io import buckets, cache
from lbm_jax.io.storage import location
from lbm_jax.model.encoders.text_cache import TextTable
from lbm_jax.robot.codec import CodecSettings
from tests.support import toys

ENCODER = types.SimpleNamespace(
    pretrained=types.SimpleNamespace(revision="toy"),
    lowers=False,
    max_tokens=4,
    features=2,
    encode=lambda texts: (np.full((3, 2), 1 + len(text)) for text in texts),
)


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("LBM_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def zero(path):
    """Keeps the size and the time of modification, as a crash does."""
    stat = path.stat()
    with path.open("r+b") as file:
        file.write(bytes(stat.st_size))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))


def empty(path):
    path.write_bytes(b"")


def damage_all(folder, damage):
    files = [path for path in folder.rglob("[!.]*") if path.is_file()]
    assert files
    for path in files:
        damage(path)


@pytest.mark.parametrize("damage", [zero, empty, Path.unlink])
def test_indexes_columns_and_statistics_are_built_again(root, tmp_path, damage):
    (tmp_path / "double.py").write_text("def double(episode):\n    return {'doubled': 2 * episode['action']}\n")
    toys.write_source(tmp_path, toys.ARM, transform="double.py:double", action="doubled")
    path = toys.write_yaml(tmp_path / "mixture.yaml", {"sources": [{"source": "arm.yaml"}]})

    def computed():
        mixture = open_mixture(str(path))
        codec = fit_codec(mixture, CodecSettings(horizon=4, image_size=8))
        return codec.statistics_arrays(), mixture.sources[0].digest(), mixture.sources[0].chunks(np.arange(5), 2)

    expected = computed()
    assert {"shard", "index", "derived", "digest", "statistics"} <= {each.name for each in root.iterdir()}
    damage_all(root, damage)
    np.testing.assert_equal(computed(), expected)


@pytest.mark.parametrize("name", ["tokens.bin", "names.bin", "starts.npy", ".*.json"])
@pytest.mark.parametrize("damage", [zero, empty])
def test_text_embeddings_are_built_again(root, name, damage):
    TextTable.cached(ENCODER, ["a", "bb", "ccc"])
    damage(next(root.glob(f"text/*/*/{name}")))
    assert TextTable.cached(ENCODER, ["a", "bb"]).lookup(np.arange(2)).tokens[:, 0, 0].tolist() == [2, 3]


def test_a_large_file_is_read_again_only_once_it_has_changed(root, monkeypatch):
    def open_entry():
        return cache.entry("large", 1, lambda folder: (folder / "column").write_bytes(b"x" * 2**23)) / "column"

    def reads():
        opened = []
        with monkeypatch.context() as patch:
            patch.setattr(
                Path,
                "open",
                lambda path, *more, real=Path.open, **keys: opened.append(path) or real(path, *more, **keys),
            )
            return opened.count(open_entry())

    column = open_entry()
    assert reads() == 0
    column.touch()
    assert [reads(), reads()] == [1, 0]
    zero(column)
    assert set(open_entry().read_bytes()) == set(b"x")


def test_an_entry_is_on_the_disk_before_it_has_its_name(monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda file: synced.append((os.fstat(file).st_ino, cache.place("a", 1).exists())))
    folder = cache.entry("a", 1, lambda folder: (folder / "file").write_text("content"))
    assert {((folder / "file").stat().st_ino, False), (folder.parent.stat().st_ino, True)} <= set(synced)


def test_a_damaged_archive_in_a_bucket_is_replaced(bucket, tmp_path, monkeypatch):
    def on_host(name):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / name))
        folder = cache.entry("kind", 1, lambda folder: (folder / "file").write_text(f"built on {name}"))
        return (folder / "file").read_text(), TextTable.cached(ENCODER, ["a"]).lookup(np.arange(1)).tokens[0, 0, 0]

    monkeypatch.setenv("LBM_CACHE", "s3://robots/damaged")
    assert on_host("one") == ("built on one", 2)
    for key in buckets.walk(location("s3://robots/damaged")):
        content, _ = buckets.read_versioned(location(f"s3://robots/damaged/{key}"))
        bucket.put(f"damaged/{key}", content.replace(b"built", bytes(5)) if "kind" in key else b"")
    assert on_host("two") == on_host("three") == ("built on two", 2)


def test_damaged_compiled_code_is_compiled_and_kept_again(root):
    program = "import jax; from lbm_jax.runtime.compilation_cache import *; keep_compiled_code()"
    program += "; jax.jit(jax.numpy.tanh)(1.0)"
    environment = {name: value for name, value in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"}
    environment["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)
    damage_all(root, empty)
    again = subprocess.run([sys.executable, "-c", program], env=environment, check=True, capture_output=True)
    assert b"Error reading" not in again.stderr
    assert next(root.glob("compiled/*/jit_tanh*")).stat().st_size
