import re
import typing

import grimp
import pytest

import lbm_jax
from lbm_jax import datasets, nn
from lbm_jax.data.sources.spec import Condition, FieldMapping, SourceSpec
from lbm_jax.evaluation.log import Failure, Rollout
from lbm_jax.robot.embodiment import Environment
from lbm_jax.sim.tasks import TASKS
from lbm_jax.sweep import spec
from lbm_jax.tools.audit.findings import Kind
from lbm_jax.training.config import TrainConfig, config_keys

SHARED = {"errors", "io", "parallel", "progress"}  # Any package may import these, so the diagram leaves them out.
ENTRIES = {"__main__", "cli", "demo", "api", "nn", "datasets"}  # Nothing imports these, so it leaves them out too.


def test_the_diagram_is_the_import_graph(pytestconfig):
    graph = grimp.build_graph("lbm_jax", cache_dir=None)
    packages = {name.removeprefix("lbm_jax.") for name in graph.find_children("lbm_jax")} - SHARED - ENTRIES
    imports = {
        (importer, imported)
        for importer in packages
        for imported in packages - {importer}
        if graph.direct_import_exists(importer=f"lbm_jax.{importer}", imported=f"lbm_jax.{imported}", as_packages=True)
    }
    page = (pytestconfig.rootpath / "docs/architecture.md").read_text()
    drawn = {(start, end) for start, ends in re.findall(r"(\w+) --> (.+)", page) for end in ends.split(" & ")}
    assert drawn == imports


def test_every_config_key_is_documented(pytestconfig):
    page = (pytestconfig.rootpath / "docs/configs.md").read_text()
    assert [key for key in config_keys(TrainConfig) if f"`{key}`" not in page] == []


def test_links_to_sections_lead_to_headings(pytestconfig):
    def anchors(page):
        return {
            re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-")
            for each in re.findall(r"^#+ (.+)", page.read_text(), re.M)
        }

    pages = [pytestconfig.rootpath / "README.md", *pytestconfig.rootpath.glob("docs/*.md")]
    links = [
        (page.parent / (file or page.name), anchor)
        for page in pages
        for file, anchor in re.findall(r"\]\(([\w/.-]*)#(.+?)\)", page.read_text())
    ]
    assert len(links) > 20
    assert [link for link in links if link[1] not in anchors(link[0])] == []


def test_links_lead_to_files_and_the_readme_lists_every_page(pytestconfig):
    readme, pages = pytestconfig.rootpath / "README.md", set(pytestconfig.rootpath.glob("docs/*.md"))
    links = {
        page: {(page.parent / link).resolve() for link in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text())}
        for page in (readme, *pages)
    }
    assert [link for found in links.values() for link in found if not link.exists()] == []
    assert pages <= links[readme]


@pytest.mark.parametrize(
    ("page", "keys"),
    [
        ("data", [*SourceSpec.model_fields, *FieldMapping.model_fields, *Condition.model_fields]),
        (
            "sweep-files",
            [
                key
                for each in vars(spec).values()
                if hasattr(each, "model_fields") and each.__module__ == spec.__name__ and each is not spec.SweepRecord
                for key in each.model_fields
                if key not in ("format_version", "description")
            ],
        ),
        ("evaluation", [*Environment.model_fields, *Rollout.model_fields, *typing.get_args(Failure)]),
        ("simulation", list(TASKS)),
        ("audit", typing.get_args(Kind)),
    ],
)
def test_every_key_of_a_file_and_every_finding_is_documented(pytestconfig, page, keys):
    text = (pytestconfig.rootpath / f"docs/{page}.md").read_text()
    assert [key for key in keys if not re.search(rf"`({{[^`]*)?{key}", text)] == []


def test_every_public_name_is_in_the_reference(pytestconfig):
    page = (pytestconfig.rootpath / "docs/api.md").read_text()
    names = [
        *lbm_jax.__all__,
        *(f"nn.{each}" for each in nn.__all__),
        *(f"datasets.{each}" for each in datasets.__all__),
    ]
    assert [name for name in names if not re.search(rf"`{name}\b", page)] == []
