import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lbm_jax import LbmError
from lbm_jax.data.mixture_file import MixtureSpec
from lbm_jax.data.source import SourceSpec
from lbm_jax.files import builtin
from lbm_jax.files.documents import MAX_YAML_BYTES, load_yaml
from lbm_jax.robot.embodiment import Embodiment
from tests.support import toys

SCHEMAS = {"embodiment": Embodiment, "mixture": MixtureSpec, "source": SourceSpec}
MIXTURE = "description: café\nsources:\n  - source: bridge\n    weight: 1e-4\n"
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
