import contextlib
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lbm_jax import LbmError
from lbm_jax.cli.options import split_overrides
from lbm_jax.data.mixture_spec import MixtureSpec
from lbm_jax.data.sources.spec import SourceSpec
from lbm_jax.io import builtin
from lbm_jax.io.schema import MAX_YAML_BYTES, load_yaml, on_one_line
from lbm_jax.robot.embodiment import Embodiment, Environment
from lbm_jax.sweep.spec import SweepSpec
from lbm_jax.training.config import load_config
from tests.support import toys

SCHEMAS = {"embodiment": Embodiment, "mixture": MixtureSpec, "source": SourceSpec}
MIXTURE = "description: café\nsources:\n  - source: bridge\n    weight: 1e-4\n"
SOURCE = "embodiment: widowx\ndataset: here\naction: action\n"
ALIASES = "a0: &a0 [1, 1]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(9))


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("yaml") / "my file.yaml"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_files_load_as_editors_save_them(path, encoding, newline):
    path.write_text(MIXTURE, encoding, newline=newline)
    mixture = load_yaml(path, MixtureSpec)
    assert (mixture.description, mixture.sources[0].weight) == ("café", 1e-4)


def read(path, text, schema=SourceSpec):
    path.write_text(text, "utf-8")
    return load_yaml(path, schema)


def test_a_leading_zero_is_not_octal(path):
    assert read(path, SOURCE + "exclude: [003, 010, 017, 08]").exclude == (3, 10, 17, 8)


@pytest.mark.parametrize("text", ["no", "On", "1:30", "007", "1.10", "1e3", "2024_01_05", "2024-01-05", "="])
def test_text_is_read_as_it_was_typed(path, text):
    spec = read(path, f"{SOURCE}split: {text}\nlanguage: [{text}]\ncameras:\n  {text}: image")
    assert (spec.split, spec.language, list(spec.cameras)) == (text, (text,), [text])


def test_an_exponent_needs_no_point(path):
    assert read(path, SOURCE + "keep_frames: {key: gap, equals: 1e-3}").keep_frames[0].equals == 0.001


def test_yes_and_no_are_booleans_wherever_a_key_takes_one(path):
    spec = read(
        path,
        "embodiment: widowx\ndataset: here\naction: {grip: {key: a, relative: yes, open: 1, closed: -1}}\nreview: no\n"
        "keep_episodes: [{key: success, equals: Yes}, {key: label, equals: 'no'}]",
    )
    assert (spec.action["grip"].relative, spec.review) == (True, False)
    assert [each.equals for each in spec.keep_episodes] == [1, "no"]
    text = "id: Toy-v0\nkwargs: {render: off, mode: 'off'}\ntasks: {a: {prompt: no, kwargs: {flags: [yes]}}}"
    scene = read(path, text, Environment)
    assert scene.kwargs == {"render": False, "mode": "off"}
    assert (scene.tasks["a"].prompt, scene.tasks["a"].kwargs) == ("no", {"flags": [True]})
    text = "base: tiny\nstrategy: grid\nobjective: {sources: a}\nslurm: {requeue: no, time: 24:00:00}"
    assert read(path, text, SweepSpec).slurm == {"requeue": False, "time": "24:00:00"}


def test_the_command_line_spells_values_as_a_file_does():
    values = {"steps": "1e4", "seed": "010", "one_batch": "no", "optimizer.learning_rate": "1e-3", "wandb": "007"}
    config = load_config("tiny", split_overrides(toys.flags(values))[1])
    found = config.steps, config.seed, config.one_batch, config.optimizer.learning_rate, config.wandb
    assert found == (10_000, 10, False, 0.001, "007")


@given(st.text() | st.text("01e.:_-?# noy'"), st.floats(0, 0.5))
def test_what_is_written_reads_back(path, text, share):
    values = {"embodiment": "a", "dataset": text, "action": {text: text}, "held_out": share}
    spec = read(path, on_one_line(values))
    assert (spec.dataset, spec.action[text].key, spec.held_out) == (text, (text,), share)


def test_the_train_step_imports_without_the_yaml_library():
    code = "import sys; sys.modules['ruamel'] = None; import lbm_jax.training.step"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_key_left_empty_takes_its_default(path):
    path.write_text(MIXTURE.replace("café", "") + "format_version:\n")
    assert load_yaml(path, MixtureSpec).description == ""


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty. It needs the keys: sources"),
        ("- 1", "must be a mapping"),
        ("sources: [\n  {source: a\n", "line 3: not valid YAML.*Check the indentation"),
        (MIXTURE.replace("weight", "wieght"), r"line 4: sources\.0\.wieght: unknown key\. Did you mean 'weight'"),
        (MIXTURE.replace("1e-4", "-1"), r"line 4: sources\.0\.weight: .*not -1"),
        (MIXTURE.replace("1e-4", ".nan"), r"sources\.0\.weight: .*finite"),
        (MIXTURE + "sources: []", "line 5: 'sources' appears twice"),
        (MIXTURE + "format_version: 2\nnovelty: 1", "Upgrade lbm-jax"),
        (MIXTURE + "format_version: 0", "Write 1"),
        ("sources: !!python/name:os.getcwd", "not valid YAML"),
        pytest.param("sources: " + "[" * 30 + "]" * 30, "nested more than 20", id="deep"),
        pytest.param("sources: " + "[" * 100_000, "nested more than 20", id="very deep"),
        pytest.param("sources: &loop [*loop]", "nested more than 20", id="loop"),
        pytest.param(ALIASES, "more than 50000 values", id="aliases"),
        pytest.param("#" * (MAX_YAML_BYTES + 1), "limit of 256 KiB", id="large"),
    ],
)
def test_a_mistake_is_located(path, content, message):
    path.write_text(content, "utf-8")
    with pytest.raises(LbmError, match=rf"my file\.yaml.*{message}"):
        load_yaml(path, MixtureSpec)


@given(st.data(), st.sampled_from([("embodiment", "widowx"), ("source", "bridge"), ("mixture", "sim")]))
def test_an_edited_file_loads_or_gives_one_short_line(path, data, which):
    content = builtin.find(*which).read_bytes()
    start = data.draw(st.integers(0, len(content)))
    insert = data.draw(st.binary(max_size=3) | st.text("[]{}:,-&*!|>'\"#? \t\n01e.", max_size=6).map(str.encode))
    path.write_bytes(content[:start] + insert + content[start + data.draw(st.integers(0, 12)) :])
    message = str(path)
    try:
        load_yaml(path, SCHEMAS[which[0]])
    except LbmError as error:
        message = str(error)
    assert message.startswith(str(path))
    assert len(message) < len(str(path)) + 300


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["", "pose", "hand", "rows"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["name", "kind", 1]), inner),
    max_leaves=4,
)


@given(st.sampled_from(["name", "kind", "size", "rotation", "relative_to", "hold", "open"]), VALUES)
def test_any_value_in_a_field_is_refused_or_makes_a_usable_embodiment(path, key, value):
    toys.write_yaml(path, toys.ARM | {"action": [toys.ARM["action"][0] | {key: value}]})
    with contextlib.suppress(LbmError):
        assert load_yaml(path, Embodiment).action_size in (6, 7, 9)


@pytest.mark.parametrize("kind", SCHEMAS)
def test_built_in_files_state_their_version(kind):
    assert builtin.names(kind)
    for name in builtin.names(kind):
        assert "format_version" in load_yaml(builtin.find(kind, name), SCHEMAS[kind]).model_fields_set
