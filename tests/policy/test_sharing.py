"""Exported policies, and policies in a bucket or on a hub."""

import contextlib
import hashlib
import http.server
import json
import os
import shutil
import subprocess
import sys
import threading
import urllib.parse

import numpy as np
import pytest

from lbm_jax import LbmError, Policy
from lbm_jax.cli.main import main
from lbm_jax.model.encoders import hub
from lbm_jax.policy import export
from lbm_jax.policy.bundle import load_bundle
from tests.support import toys

COMMIT = "a" * 40


@pytest.fixture(scope="module")
def exported(toy_run, t5_folder, tmp_path_factory):
    """Of a policy whose text encoder is gone."""
    folder = tmp_path_factory.mktemp("export")
    policy, encoder = shutil.copytree(toy_run / "policy", folder / "policy"), shutil.copytree(t5_folder, folder / "t5")
    manifest = json.loads((policy / "policy.json").read_text())
    manifest["text_encoder"]["name"] = manifest["model"]["text"]["encoder"] = str(encoder)
    settings = json.loads((encoder / "config.json").read_text())
    (encoder / "config.json").write_text(json.dumps(settings | {"_name_or_path": str(encoder)}))
    manifest["text_encoder"]["revision"] = hub.digest(encoder, "text")
    (policy / "policy.json").write_text(json.dumps(manifest))
    assert main(["export", str(policy), f"--out={folder / 'à livrer'}"]) == 0
    shutil.rmtree(encoder)
    return folder / "à livrer"


def chunk(run):
    policy = Policy.load(run)
    return policy.infer(policy.example_observation("arm"), "arm")["actions"]


def test_an_export_and_a_fine_tune_of_it_need_nothing_else_and_name_no_path(exported, toy_run, tmp_path):
    np.testing.assert_array_equal(chunk(exported), chunk(toy_run))
    robot = toys.write_robot_file(tmp_path, toys.ARM)
    assert (
        main(["finetune", str(robot), f"--from={exported}", f"--workdir={tmp_path / 'run'}", "--config.steps=0"]) == 0
    )
    assert load_bundle(tmp_path / "run").text_encoder().pretrained.folder == tmp_path / "run/policy/text_encoder"
    assert main(["export", str(tmp_path / "run"), f"--out={tmp_path / 'again'}"]) == 0
    for path in (*exported.rglob("*.*"), *(tmp_path / "again").rglob("*.*")):
        assert bytes(tmp_path.parent) not in path.read_bytes(), path


def test_of_two_exports_to_one_folder_the_slower_fails(exported, tmp_path, monkeypatch, capsys):
    command = ["export", str(exported), f"--out={tmp_path / 'out'}"]

    def overtaken(folder, bundle):
        monkeypatch.undo()
        assert main(command) == 0
        export.save_bundle(folder, bundle)

    monkeypatch.setattr(export, "save_bundle", overtaken)
    assert main(command) == 2
    assert "Something else wrote to" in capsys.readouterr().err
    assert os.listdir(tmp_path) == ["out"]


def test_the_next_export_removes_what_a_killed_one_left(exported, tmp_path):
    killed = (
        "import os, pathlib, sys; from lbm_jax.io import atomic\n"
        "with atomic.creating_folder(pathlib.Path(sys.argv[1])) as folder:\n"
        "    (folder / 'weights').touch(); os._exit(9)"
    )
    assert subprocess.run([sys.executable, "-c", killed, tmp_path / "first"]).returncode == 9
    assert list(tmp_path.glob(".*/weights"))
    assert main(["export", str(exported), f"--out={tmp_path / 'second'}"]) == 0
    assert os.listdir(tmp_path) == ["second"]


def test_an_export_replaces_nothing_and_is_refused_once_damaged(exported, toy_run, tmp_path):
    copy = shutil.copytree(exported, tmp_path / "copy")
    (copy / "text_encoder/tokenizer.json").write_text("{}")
    assert main(["export", str(toy_run), f"--out={copy}"]) == 2
    with pytest.raises(LbmError, match="text_encoder is missing or damaged"):
        Policy.load(copy)


def test_a_policy_loads_from_a_bucket_and_follows_its_changes(exported, toy_run, bucket):
    bucket.upload(toy_run / "policy", "run/policy")
    assert load_bundle("s3://robots/run").text_folder is None
    bucket.upload(exported, "run/policy")
    found = load_bundle("s3://robots/run")
    assert found.text_folder.is_dir()
    np.testing.assert_equal(found.weights, load_bundle(toy_run).weights)
    copy = found.text_folder.with_name("weights.safetensors")
    content = copy.read_bytes()
    copy.write_bytes(content[:-64] + b"\x01" * 64)
    np.testing.assert_equal(load_bundle("s3://robots/run").weights, load_bundle(toy_run).weights)
    with pytest.raises(LbmError, match=r"s3://robots/other has no policy\.json"):
        Policy.load("s3://robots/other")


@contextlib.contextmanager
def serving_as_a_hub(folder):
    """The repository lab/arm."""
    files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    tree = [
        {"type": "file", "path": name, "size": len(each), "oid": hashlib.sha1(each).hexdigest()}
        for name, each in files.items()
    ]
    info = {"id": "lab/arm", "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
    routes = {f"/lab/arm/resolve/{COMMIT}/{name}": content for name, content in files.items()}
    routes |= {"/api/models/lab/arm/revision/v1": json.dumps(info).encode()}
    routes |= {f"/api/models/lab/arm/tree/{COMMIT}": json.dumps(tree).encode()}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            content = routes.get(urllib.parse.urlsplit(self.path).path, b"")
            self.send_response(200 if content else 404)
            headers = {
                "Content-Length": len(content),
                "ETag": hashlib.sha1(content).hexdigest(),
                "X-Repo-Commit": COMMIT,
            }
            for name, value in headers.items():
                self.send_header(name, str(value))
            self.end_headers()
            return content

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_policy_loads_from_a_hub(exported, tmp_path):
    """In a process of its own, since the hub's library reads its address once."""
    with serving_as_a_hub(exported) as address:
        environment = os.environ | {"HF_ENDPOINT": address, "HF_HOME": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "0"}
        environment.pop("HF_HUB_CACHE", None)
        command = [sys.executable, "-m", "lbm_jax", "export", "hf://lab/arm@v1", f"--out={tmp_path / 'copy'}"]
        subprocess.run(command, env=environment, check=True)
    assert load_bundle(tmp_path / "copy").manifest == load_bundle(exported).manifest
    with pytest.raises(LbmError, match="hf://OWNER/NAME"):
        Policy.load("lab/arm")
