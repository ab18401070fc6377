"""What a long run needs: a lock, retention, SIGTERM, skipped steps, and a record of itself."""

import json
import os
import shutil
import signal
import sys
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
from jax._src.compilation_cache import compress_executable

from lbm_jax import LbmError
from lbm_jax.errors import Preempted
from lbm_jax.io import cache
from lbm_jax.io.storage import location
from lbm_jax.policy.bundle import load_bundle
from lbm_jax.runtime import compilation_cache
from lbm_jax.training.checkpoint_download import downloading
from lbm_jax.training.config import load_config
from lbm_jax.training.loop import Meter
from lbm_jax.training.run_folder import RunFolder
from lbm_jax.training.train import train
from tests.support import jobs, toys

pytestmark = pytest.mark.integration


@pytest.fixture
def before_step(monkeypatch):
    """Calls a function with the batch of that step, for which it may return another."""
    watch = Meter.watch

    def install(step, function):
        def watched(meter, batches):
            for number, (batch, text) in enumerate(watch(meter, batches), 1):
                yield (number == step and function(batch)) or batch, text

        monkeypatch.setattr(Meter, "watch", watched)

    return install


def test_sigterm_saves_and_a_second_job_is_refused(toy_run, toy_overrides, tmp_path, before_step):
    config = load_config("tiny", toy_overrides | {"save_every": 1, "keep_last": 1, "keep_every": 4})

    def disturb(batch):
        with pytest.raises(LbmError, match="another job is writing"):
            train(config, tmp_path)
        os.kill(os.getpid(), signal.SIGTERM)

    before_step(2, disturb)
    with pytest.raises(Preempted, match="step 2 saved"):
        train(config.model_copy(update={"save_every": 100}), tmp_path)
    assert jobs.saved_steps(tmp_path) == [2]
    before_step(0, None)
    train(config, tmp_path)
    assert jobs.saved_steps(tmp_path) == [4, 6]
    np.testing.assert_equal(load_bundle(tmp_path).weights, load_bundle(toy_run).weights)
    starts = json.loads((tmp_path / "config.json").read_text())["starts"]
    assert [(start["step"], start["versions"]["jax"]) for start in starts] == [
        (0, jax.__version__),
        (2, jax.__version__),
    ]


def test_a_step_that_is_not_finite_is_skipped_and_names_its_sample(toy_run, toy_overrides, tmp_path, before_step):
    run, spoiled = shutil.copytree(toy_run, tmp_path / "run"), {}

    def spoil(batch):
        actions = batch.actions.copy()
        actions[5, 0, 0] = np.inf
        name = ("arm", "rover")[batch.source[5]]
        ends = np.cumsum(toys.LENGTHS)
        episode = int(np.searchsorted(ends, batch.frame[5], "right"))
        spoiled.update(source=name, episode=episode, frame=int(batch.frame[5] - [0, *ends][episode]))
        return batch._replace(actions=actions)

    shutil.rmtree(run / "checkpoints/6")
    before_step(2, spoil)
    train(load_config("tiny", toy_overrides), run)
    (skipped,) = map(json.loads, (run / "skipped.jsonl").read_text().splitlines())
    assert (skipped["step"], skipped["not_finite"]) == (5, "loss")
    assert [{key: sample[key] for key in spoiled} for sample in skipped["samples"]] == [spoiled]
    assert [line["step"] for line in jobs.lines(run) if line.get("skipped")] == [5]
    assert jobs.losses(run)[6] == pytest.approx(jobs.losses(toy_run)[6], rel=0.05)


def test_weights_and_biases_is_optional_and_continues_one_run(toy_run, toy_overrides, tmp_path, monkeypatch):
    run, config = shutil.copytree(toy_run, tmp_path / "run"), load_config("tiny", toy_overrides | {"wandb": "us/lbm"})
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(LbmError, match="pip install wandb"):
        train(config, run)
    monkeypatch.setitem(sys.modules, "wandb", wandb := mock.MagicMock())
    train(config, run)
    identity = {"entity": "us", "project": "lbm", "id": json.loads((toy_run / "config.json").read_text())["id"]}
    assert identity.items() <= wandb.init.call_args.kwargs.items()
    wandb.init.return_value.log.assert_called_once_with({"step": 6, "resumed_from": 6})


def test_saves_can_go_by_time_and_only_exact_multiples_are_kept(toy_overrides, tmp_path):
    changes = {"steps": 9, "save_every": 100, "save_minutes": 1e-9, "keep_last": 1, "keep_every": 4}
    train(load_config("tiny", toy_overrides | changes | {"held_out_batches": 0}), tmp_path)
    assert jobs.saved_steps(tmp_path) == [4, 8, 9]


def test_a_process_downloads_only_the_chunks_of_its_devices(bucket):
    for name in ("0.0", "1.0", "2.0", "3.0"):
        bucket.put(f"chunks/checkpoints/3/w/{name}", b"x")
    bucket.put("chunks/checkpoints/3/w/.zarray", b'{"shape": [8, 4], "chunks": [2, 4]}')
    sharding = mock.Mock(addressable_devices_indices_map=lambda shape: {"device": (slice(3, 6), slice(None))})
    with downloading(location("s3://robots/chunks/checkpoints/3")) as download:
        download.fetch_chunks([mock.Mock(shape=(8, 4), sharding=sharding)])
        assert sorted(path.name for path in download.folder.glob("w/[0-9]*")) == ["1.0", "2.0"]
    assert not download.folder.exists()


def test_gpu_hosts_get_each_others_compiled_code_and_keep_only_what_all_have(bucket, tmp_path, monkeypatch):
    def host(name, others):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / name))
        monkeypatch.setattr(compilation_cache.distributed, "gather", lambda own: [own, others])
        fake.config.values = {"jax_compilation_cache_dir": str(cache.place("compiled", "any").resolve())}
        return compilation_cache.SharedCode("run"), Path(fake.config.update.call_args.args[1])

    fake = mock.Mock(default_backend=lambda: "gpu", process_count=lambda: 2)
    monkeypatch.setattr(compilation_cache, "jax", fake)
    monkeypatch.setattr(compilation_cache, "reset_cache", lambda: None)
    monkeypatch.setenv("LBM_CACHE", "s3://robots/compiled code")
    first, folder = host("first", "")
    folder.mkdir(parents=True)
    for name in ("step-cache", "other-cache"):
        (folder / name).write_bytes(compress_executable(b"code"))
    (folder / "torn-cache").write_bytes(b"half")
    first.push()
    _, folder = host("second", "step-cache torn-cache")
    assert [path.name for path in folder.glob("*-cache")] == ["step-cache"]


def test_a_checkpoint_in_a_bucket_counts_only_once_it_is_whole(bucket):
    for name in ("3/commit_success.txt", "3/default/a", "6/default/a"):
        bucket.put(f"cut short/checkpoints/{name}", b"x")
    run = RunFolder(location("s3://robots/cut short"))
    assert run.saved_steps() == [3]
    run.remove_unfinished()
    assert (run.has("checkpoints/3/default"), run.has("checkpoints/6")) == (True, False)
