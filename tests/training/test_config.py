import pytest

from lbm_jax import LbmError
from lbm_jax.training.config import load_config


def test_overrides_take_the_type_of_their_key():
    config = load_config("tiny", {"optimizer.learning_rate": "1e-4", "model.scan": "true", "mixture": "2024"})
    assert (config.optimizer.learning_rate, config.model.scan, config.mixture) == (1e-4, True, "2024")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"stepz": "1"}, r"--config\.stepz: .*tiny\.py has no such key\. Did you mean 'steps'"),
        ({"learning_rate": "1"}, r"Did you mean 'optimizer\.learning_rate'"),
        ({"optimizer.lr": "1"}, "Under 'optimizer': Choose from: .*learning_rate"),
        ({"model.image": "1"}, r"Under 'model\.image': Choose from: channels"),
        ({"optimiser.clip": "1"}, r"Did you mean 'optimizer\.clip_norm'"),
        ({"steps": "many"}, r"steps: .*integer.*'many'"),
        ({"batch_size": "0"}, "batch_size: .*greater than 0"),
        ({"optimizer.learning_rate": "nan"}, r"optimizer\.learning_rate: .*finite"),
        ({"model.heads": "7"}, r"must be a multiple of heads \(7\)"),
    ],
)
def test_bad_overrides_are_refused(overrides, message):
    with pytest.raises(LbmError, match=message):
        load_config("tiny", overrides)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return ConfigDict({'mixture': 'sim', 'steps': 1, 'batch_size': 1, 'model': {'widht': 1}})", "mean 'width'"),
        ("return ConfigDict({'mixture': 'sim', 'steps': 1})", "batch_size: this key is required"),
        ("return 1 / 0", "line 3: ZeroDivisionError"),
    ],
)
def test_a_bad_config_file_is_named(tmp_path, body, message):
    path = tmp_path / "mine.py"
    path.write_text(f"from ml_collections import ConfigDict\ndef get_config():\n    {body}\n")
    with pytest.raises(LbmError, match=rf"mine\.py.*{message}"):
        load_config(str(path))


def test_a_key_that_was_removed_changes_nothing():
    assert load_config("tiny", {"clip_rare_moves": "false"}) == load_config("tiny")
