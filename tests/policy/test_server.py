import socket
import urllib.request

import jax
import numpy as np
import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from lbm_jax import LbmError, Policy, RemotePolicy, open_dataset
from lbm_jax.cli.main import main
from lbm_jax.client import wire
from lbm_jax.data.loader import Batches
from lbm_jax.data.mixture import open_mixture
from lbm_jax.evaluation.offline.observations import Replay
from lbm_jax.model.encoders.text_cache import TextTable
from lbm_jax.policy.bundle import load_bundle
from lbm_jax.serving.service import Service
from tests.support import toys
from tests.support.clients import serving

pytestmark = pytest.mark.integration

KEY = "sesame"
CLIENT = {"images": {"front": "observation/image", "rear": "images/cam_low"}, "state": "observation/state"}


@pytest.fixture(scope="module")
def server(toy_run, tmp_path_factory):
    wheels, *others = toys.ROVER["action"]
    robot = toys.ROVER | {"client": CLIENT, "action": [wheels | {"limits": {"high": 0.1}}, *others]}
    file = toys.write_yaml(tmp_path_factory.mktemp("served") / "rover.yaml", robot)
    with serving(toy_run, f"--robot={file}", "--max-message-mb=1", "--prompt=drive", key=KEY) as running:
        yield running


@pytest.fixture(scope="module")
def policy(toy_run):
    return Policy.load(toy_run)


@pytest.fixture(scope="module")
def rover(toy_mixture):
    return open_mixture(str(toy_mixture)).sources[1]


@pytest.fixture
def remote(server):
    with RemotePolicy(server.address, api_key=KEY) as policy:
        yield policy


@pytest.fixture
def raw(server):
    with connect(server.address, additional_headers={"Authorization": f"Api-Key {KEY}"}, proxy=None) as connection:
        connection.recv()
        yield connection


def test_a_replayed_episode_gets_the_local_policys_actions(remote, policy, rover):
    assert remote.describe()["action"][0]["limits"] == {"high": 0.1}
    replay, prefix = Replay(policy, rover, 0), None
    for frame in range(toys.LENGTHS[0]):
        expected = policy.infer(observation := replay.observe(frame), "rover", frame, prefix=prefix)["actions"]
        np.testing.assert_array_equal(remote.infer(observation, seed=frame, prefix=prefix)["actions"], expected)
        prefix = expected[:2]


def test_the_served_model_sees_the_tensors_of_validation(toy_run, toy_mixture, policy, rover):
    bundle, seen = load_bundle(toy_run), []
    batches, service = (
        Batches(open_mixture(str(toy_mixture)), bundle.codec, size=1, seed=0),
        Service(Policy(bundle), "rover"),
    )
    service._policy._sample = lambda *inputs: seen.append(inputs) or inputs[2]
    table = TextTable.cached(bundle.text_encoder(), batches.instructions)
    for number in range(3):
        batch = batches.held_out(1, number)
        service.answer(wire.pack(Replay(policy, rover, 0).observe(int(batch.frame[0]))))
        (observation, text, *_), expected = seen[-1], table.lookup(batch.instruction)
        jax.tree.map(np.testing.assert_array_equal, observation, batch.observation)
        # Half precision, from an encoder that ran on one text and on many.
        np.testing.assert_allclose(text.tokens[text.mask], expected.tokens[expected.mask], rtol=2e-3, atol=1e-4)


def test_flat_keys_one_vector_and_channels_first_are_adapted(raw, policy, rover):
    observation = Replay(policy, rover, 0).observe(0) | {"prompt": "drive"}
    front, rear = observation["images"].values()
    state = np.concatenate(list(observation["state"].values()))
    raw.send(
        wire.pack(
            {"observation/image": front, "images": {"cam_low": rear.transpose(2, 0, 1)}, "observation/state": state}
            | {"seed": 0, "raw": True}
        )
    )
    np.testing.assert_array_equal(wire.unpack(raw.recv())["actions"], policy.infer(observation, "rover")["actions"])


def test_a_client_with_no_executor_gets_a_chunk_within_the_limits(raw, policy, rover):
    observation = Replay(policy, rover, 0).observe(0)
    free = policy.infer(observation, "rover")["actions"]
    wheels = toys.ROVER["action"][0]["size"]
    raw.send(wire.pack(observation | {"seed": 0}))
    limited = wire.unpack(raw.recv())["actions"]
    assert free[:, :wheels].max() > 0.1
    np.testing.assert_array_equal(limited[:, :wheels], np.minimum(free[:, :wheels], np.float32(0.1)))


def test_requests_with_no_seed_get_different_noise(raw, policy):
    chunks = []
    for _ in range(2):
        raw.send(wire.pack(policy.example_observation("rover")))
        chunks.append(wire.unpack(raw.recv())["actions"])
    assert not np.array_equal(*chunks)


@pytest.mark.parametrize(
    ("change", "refusal"),
    [
        (b"\xc1", "cannot be read"),
        (b"\x91" * 5000, "cannot be read"),
        (b"\x01", "is no map"),
        ("{}", "is text"),
        ({"state": np.zeros(4)}, "one vector of 9 values"),
        ({"state": np.full(9, np.nan)}, "NaN"),
        ({"state": "here"}, "must be a dictionary"),
        ({"images": {"front": np.zeros((4, 4, 3), "u1")}}, "needs ['front', 'rear']"),
        ({"images": dict.fromkeys(("front", "rear"), np.zeros((4, 4, 3)))}, "Give uint8 RGB"),
        ({"images": dict.fromkeys(("front", "rear"), ((1,), (1, 2)))}, "Give uint8 RGB"),
        ({"prompt": 3}, "must be text"),
        ({"seed": -1}, "seed is -1"),
        ({"prefix": np.zeros((2, 3))}, "prefix has shape"),
    ],
    ids=range(13),
)
def test_a_bad_request_is_refused_and_the_connection_goes_on(raw, policy, change, refusal):
    good = policy.example_observation("rover")
    raw.send(wire.pack(good | change) if isinstance(change, dict) else change)
    assert refusal in raw.recv()
    raw.send(wire.pack(good))
    assert wire.unpack(raw.recv())["actions"].shape == (8, 11)


def test_rude_clients_do_not_disturb_another(server, raw, remote, policy):
    with pytest.raises(ConnectionClosed, match="too big"):
        raw.send(bytes(2**20 + 1)) or raw.recv()
    with pytest.raises(LbmError, match="API key is missing or wrong"):
        RemotePolicy(server.address, api_key="sesamé")
    with socket.create_connection(("127.0.0.1", server.port)) as stranger:
        stranger.sendall(b"nonsense\r\n\r\n")
    with RemotePolicy(server.address, api_key=KEY) as vanishing:
        vanishing._connection.send(wire.pack(policy.example_observation("rover")))
        vanishing._connection.socket.shutdown(socket.SHUT_RDWR)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    assert opener.open(f"http://127.0.0.1:{server.port}/healthz").status == 200
    assert remote.infer(policy.example_observation("rover"))["server_timing"]["infer_ms"] > 0


def test_a_client_connects_again_and_the_log_holds_its_requests(toy_run, policy, tmp_path):
    observation, flags = policy.example_observation("arm"), ["--embodiment=arm", f"--log={tmp_path / 'log'}"]
    with serving(toy_run, *flags) as first:
        remote = RemotePolicy(first.address)
        chunks = [remote.infer(observation, seed=seed)["actions"] for seed in range(3)]
        with pytest.raises(InvalidStatus, match="403"), connect(first.address, origin="http://a.test", proxy=None):
            pass
    with pytest.raises(LbmError, match="does not answer"):
        remote.infer(observation)
    with serving(toy_run, *flags, port=first.port), remote:
        np.testing.assert_array_equal(remote.infer(observation)["actions"], chunks[0])
    before, after = open_dataset(tmp_path / "log")
    np.testing.assert_array_equal(before["chunk"], chunks)
    np.testing.assert_array_equal(after["observation/state/hand"], [observation["state"]["hand"]])
    assert (list(before["seed"]), before["infer_ms"].min() > 0) == (["0", "1", "2"], True)


def test_an_open_address_needs_a_key_and_a_taken_port_is_named(server, toy_run, capsys, monkeypatch):
    monkeypatch.delenv("LBM_API_KEY", raising=False)
    monkeypatch.setattr(
        socket.socket, "bind", lambda self, address, bind=socket.socket.bind: bind(self, ("127.0.0.1", address[1]))
    )
    assert main(["serve", str(toy_run), "--host=0.0.0.0", f"--port={server.port}"]) == 2
    assert "Set LBM_API_KEY, or pass --no-key" in capsys.readouterr().err
    assert main(["serve", str(toy_run), f"--port={server.port}"]) == 2
    assert "Change --host or --port" in capsys.readouterr().err
