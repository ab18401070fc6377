import pytest

from lbm_jax import LbmError
from lbm_jax.io import builtin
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


def test_a_users_config_gets_the_recipe_of_mini_and_may_start_from_its_file(tmp_path):
    mini = load_config("mini")
    bare = tmp_path / "bare.py"
    bare.write_text(
        "from ml_collections import ConfigDict\n"
        "get_config = lambda: ConfigDict(dict(mixture='sim', steps=1, batch_size=1))"
    )
    own = load_config(bare)
    assert (own.optimizer, own.flow, own.augment) == (mini.optimizer, mini.flow, mini.augment)
    assert own.model.model_copy(update={"image": mini.model.image}) == mini.model

    derived = tmp_path / "derived.py"
    derived.write_text(
        "import runpy\n"
        "def get_config():\n"
        f"    config = runpy.run_path({str(builtin.find('config', 'small'))!r})['get_config']()\n"
        "    config.workers = 3\n"
        "    config.flow.huber /= 2\n"
        "    return config\n"
    )
    assert load_config(derived) == load_config("small", {"workers": 3, "flow.huber": 0.05})
