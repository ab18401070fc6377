import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import compiling, toys

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def repository(pytestconfig, tmp_path_factory):
    """A git repository of the working tree as it is now."""
    root, copy = pytestconfig.rootpath, tmp_path_factory.mktemp("repository")
    listed = subprocess.check_output(["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"], cwd=root)
    for name in filter(lambda name: (root / name).is_file(), listed.decode().split("\0")):
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(root / name, copy / name)
    for command in ("init -q", "add .", "-c user.name=test -c user.email=test@example.com commit -qm copy"):
        subprocess.run(["git", *command.split()], cwd=copy, check=True)
    return copy


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    folder = tmp_path_factory.mktemp("environment")
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    return folder / "bin"


def static_files(package):
    return {each.relative_to(package) for each in package.glob("**/static/*")}


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_copy_records_and_trains(repository, environment, t5_folder, tmp_path, origin):
    def run(program, *arguments):
        subprocess.run(
            [environment / program, *arguments], cwd=tmp_path, env=os.environ | compiling.QUICKLY, check=True
        )

    package = f"git+{repository.as_uri()}"
    if origin == "wheel":
        run("pip", "wheel", "--quiet", "--no-deps", repository)
        package = next(tmp_path.glob("*.whl"))
    run("pip", "uninstall", "--quiet", "--yes", "lbm-jax")
    run("pip", "install", "--quiet", "--no-compile", "--constraint", repository / "constraints.txt", package)
    for name in ("atlas", "atlas_mts", "ramen"):
        run("lbm", "record", f"--embodiment={name}", "--task=pick_place", "--episodes=1", f"--out=sim_{name}")
    run("lbm", "data", "check", "sim_ramen")  # Its page's template has to be in the wheel.
    (installed,) = environment.parent.glob("lib/*/site-packages/lbm_jax")
    assert static_files(installed) == static_files(repository / "lbm_jax") != set()
    run("lbm", "init", "sim_ramen")
    assert Path(re.search(r"file://(.*)", (tmp_path / "robot.yaml").read_text())[1]).is_file()  # So has the schema.
    run("lbm", "sweep", "planted", "--dry-run")
    overrides = toys.SMALL_MODEL | {"model.text.encoder": t5_folder, "steps": 2}
    run("lbm", "train", "tiny", "--workdir=run", *toys.flags(overrides))
    assert json.loads((tmp_path / "run/policy/policy.json").read_text())["step"] == 2


def test_the_light_install_is_small_and_runs_an_export(repository, tmp_path):
    released = repository / "tests/policy/released/1"
    subprocess.run(
        [sys.executable, "-m", "lbm_jax", "export", released, "--out=arm", "--format=onnx"], cwd=tmp_path, check=True
    )
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "light"], check=True)
    python = tmp_path / "light/bin/python"
    install = [python, "-m", "pip", "install", "--quiet", "--constraint", repository / "constraints.txt"]
    plain = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}

    def run(code):
        subprocess.run([python, "-c", code], cwd=tmp_path, env=plain, check=True)

    subprocess.run([*install, repository / "client"], env=plain, check=True)
    run("from lbm_jax import ChunkExecutor, RemotePolicy")
    refused = subprocess.run(
        [python.with_name("lbm"), "train", "tiny", "--workdir=x"], cwd=tmp_path, env=plain, capture_output=True
    )
    assert (refused.returncode, b"the light package lacks" in refused.stderr) == (2, True)
    subprocess.run([*install, f"{repository / 'client'}[onnx]"], env=plain, check=True)
    run(
        "import importlib.util, lbm_jax, lbm_jax.cli.main, lbm_jax.serving.server, lbm_jax.policy.opening;"
        "assert not importlib.util.find_spec('jax'); p = lbm_jax.OnnxPolicy.load('arm'); name = p.embodiments[0];"
        "assert p.infer(p.example_observation(name), name)['actions'].any()"
    )
    size = sum(path.stat().st_size for path in (tmp_path / "light/lib").rglob("*") if path.is_file())
    print(f"The light install takes {size / 1e6:.0f} MB.")
    assert size < 300e6
