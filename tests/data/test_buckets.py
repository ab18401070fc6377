import numpy as np
import pytest

from lbm_jax import LbmError, open_dataset
from lbm_jax.cli.main import main
from lbm_jax.data.fitting import fit_codec
from lbm_jax.data.loader import Batches
from lbm_jax.data.mixture import open_mixture
from lbm_jax.data.sources.access import Access
from lbm_jax.data.sources.source import open_source
from lbm_jax.io.storage import location
from lbm_jax.robot.codec import CodecSettings
from tests.support import toys


def stream(path, access=None, workers=0):
    mixture = open_mixture(str(path), access)
    batches = Batches(mixture, fit_codec(mixture, CodecSettings(horizon=8, image_size=16)), size=16, seed=0)
    return list(batches.stream(0, 4, workers))


@pytest.mark.parametrize(("scheme", "workers"), [("s3", 0), ("gs", 1)])
def test_a_slow_bucket_that_drops_connections_gives_the_local_batches(bucket, tmp_path, scheme, workers):
    mixture = toys.write_mixture(tmp_path)
    toys.to_array_record(tmp_path / "arm data")
    for name in ("arm", "rover"):
        bucket.upload(tmp_path / f"{name} data", f"{scheme}/données {name}/1.0.0")
    bucket.degrade(delay=0.03, drop=0.15)
    remote = {name: location(f"{scheme}://robots/{scheme}/données {name}") for name in ("arm", "rover")}
    np.testing.assert_equal(stream(mixture, Access(datasets=remote), workers), stream(mixture))
    counts = bucket.degrade()
    assert counts["dropped"] > 2
    assert counts["most_in_flight"] > 2


def test_episodes_are_read_from_a_bucket(bucket, tmp_path):
    written = toys.random_episodes(toys.ARM)
    bucket.upload(toys.write_dataset(tmp_path, written), "episodes")
    np.testing.assert_array_equal(open_dataset("s3://robots/episodes/")[3]["front"], written[3]["front"])


def test_a_replaced_or_removed_object_is_noticed(bucket, tmp_path, capsys):
    path = toys.write_source(tmp_path, toys.ARM, dataset="arm")
    bucket.upload(tmp_path / "arm data", "root/arm")
    source, key = open_source(path, Access(location("s3://robots/root"))), "root/arm/toy-train.tfrecord-00000"
    content = bytearray(next((tmp_path / "arm data").glob("*-00000")).read_bytes())
    content[500] ^= 1
    bucket.put(key, content)
    assert main(["data", "inspect", "s3://robots/root/arm"]) == 2
    assert f"s3://robots/{key} fails its checksum" in capsys.readouterr().err
    bucket.delete(key)
    with pytest.raises(LbmError, match=f"s3://robots/{key} is missing"):
        toys.images(source, [0])


@pytest.mark.parametrize(
    ("url", "message"), [("s3://robots/absent", "does not exist"), ("s3://absent", "NoSuchBucket")]
)
def test_a_wrong_address_gives_one_line(bucket, capsys, url, message):
    assert main(["data", "inspect", url]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert url in line
    assert message in line
