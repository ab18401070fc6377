import os
from pathlib import Path

import hypothesis
import pytest

from tests.support import random_t5, smolvla, toys

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _own_caches(tmp_path_factory):
    """Keeps out of the user's cache, and lets tests and their subprocesses share compiled code."""
    import jax

    compiled = str(tmp_path_factory.mktemp("compiled"))
    jax.config.update("jax_compilation_cache_dir", compiled)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LBM_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        patch.setenv("JAX_COMPILATION_CACHE_DIR", compiled)
        yield


@pytest.fixture(scope="session")
def rlds_root():
    if not os.environ.get("LBM_TEST_DATA"):
        pytest.skip("needs real recordings: set LBM_TEST_DATA to a folder with rlds/bridge_dataset")
    return Path(os.environ["LBM_TEST_DATA"], "rlds").resolve()


@pytest.fixture(scope="session")
def t5_folder(tmp_path_factory):
    return random_t5.write(tmp_path_factory.mktemp("t5"))


@pytest.fixture(scope="session")
def smolvla_folder(tmp_path_factory):
    """What tests/support/smolvla.py describes. Tests must copy a part before they change it."""
    return smolvla.unpack(tmp_path_factory.mktemp("smolvla"))


@pytest.fixture(scope="session")
def toy_mixture(tmp_path_factory):
    """The path of a mixture of two made-up robots. Tests must not change its folder."""
    return toys.write_mixture(tmp_path_factory.mktemp("mes données"))


@pytest.fixture(scope="session")
def toy_overrides(toy_mixture, t5_folder):
    sizes = {"mixture": toy_mixture, "model.text.encoder": t5_folder, "steps": 6, "save_every": 3, "log_every": 1}
    return {key: str(value) for key, value in (toys.SMALL_MODEL | sizes).items()}


@pytest.fixture(scope="session")
def toy_run(toy_overrides, tmp_path_factory):
    """A finished run. Tests must copy it before they change it."""
    from lbm_jax.training.config import load_config
    from lbm_jax.training.train import train

    run = tmp_path_factory.mktemp("première run")
    train(load_config("tiny", toy_overrides), run)
    return run


@pytest.fixture(scope="session")
def sim_root(tmp_path_factory):
    """A data root with three episodes of each of the demo's stand-ins."""
    from lbm_jax.sim.recording import record

    root = tmp_path_factory.mktemp("sim")
    for embodiment in ("atlas", "atlas_mts", "ramen"):
        record(embodiment, "pick_place", 3, root / f"sim_{embodiment}")
    return root


@pytest.fixture(scope="module")
def chromium():
    from tests.support import browser

    with browser.chromium() as started:
        yield started


@pytest.fixture(scope="module")
def _bucket_server():
    from benchmarks import bucket_server
    from lbm_jax.io import buckets

    with bucket_server.serving() as server, pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("AWS_", "GOOGLE_"))]:
            patch.delenv(name)
        for name, value in server.environment.items():
            patch.setenv(name, value)
        yield server
    buckets._store.cache_clear()


@pytest.fixture
def bucket(_bucket_server):
    """`s3://robots`, on loopback."""
    _bucket_server.degrade()
    return _bucket_server
