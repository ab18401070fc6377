import importlib.util
import json
import subprocess
import sys

import jax
import numpy as np
import pytest

from lbm_jax import LbmError
from lbm_jax.cli.main import main
from lbm_jax.model.config import ImageConfig
from lbm_jax.model.encoders.choice import describe_checkpoint
from lbm_jax.model.encoders.text import TextEncoder
from lbm_jax.model.encoders.text_cache import TextTable
from lbm_jax.runtime import devices
from lbm_jax.training import sharding
from lbm_jax.training.config import load_config
from lbm_jax.training.planning import costs, plan, workload
from lbm_jax.training.planning.targets import Target
from lbm_jax.training.planning.workload import Workload
from lbm_jax.training.preparation import prepare
from lbm_jax.training.step import Trainer
from tests.support import references, toys

GIB = 2**30
PODS = [("v5e-256", 1), ("v5p-128", 1), ("v6e-256", 1), ("v5e-256", 2)]


def estimate(name, slices=1, **overrides):
    target = Target.parse(name, slices)
    with devices.assuming("tpu"):
        config = load_config("lbm_450m", overrides)
        work = Workload.of(config, target.chips, group=target.fsdp_group(config.fsdp))
        return plan.estimate(work, target.bytes_per_chip)


@pytest.mark.parametrize(
    ("name", "chips", "topology"),
    [
        ("v5e-256", 256, "v5e:16x16"),
        ("v5litepod-8", 8, "v5e:2x4"),
        ("v5p-128", 64, "v5p:4x4x4"),
        ("v4-8", 4, "v4:2x2x1"),
    ],
)
def test_a_target_has_the_clouds_name(name, chips, topology):
    assert (Target.parse(name).chips, Target.parse(name).topology) == (chips, topology)


@pytest.mark.parametrize(("name", "slices"), [("v5e", 1), ("v9-8", 1), ("v5e-512", 1), ("h100-8", 2), ("v5e-256", 99)])
def test_a_target_that_does_not_exist_is_refused(name, slices):
    with pytest.raises(LbmError, match="--target"):
        Target.parse(name, slices)


def test_the_planned_shapes_are_those_of_a_real_run(toy_overrides):
    config = load_config("tiny", toy_overrides | toys.LARGE_DESIGN | {"microbatch": 4})
    real, work = prepare(config, None, sharding.make_mesh(1, 8), None, None), Workload.of(config, 1)
    batch = real.batches.training(0)
    text = TextTable.cached(real.encoder, real.batches.instructions).lookup(batch.instruction)
    planned_batch, planned_text = work.inputs(work.microbatches)
    assert jax.eval_shape(lambda: batch) == planned_batch
    assert text.tokens.dtype == planned_text.tokens.dtype
    assert np.less_equal(text.tokens.shape, planned_text.tokens.shape).all()
    assert work.skeleton.shapes == real.manifest.skeleton().shapes


@pytest.mark.parametrize("name", [name for name, each in references.HUB.items() if each[0] in workload.TEXT_FEATURES])
def test_the_built_in_sizes_are_those_of_the_real_encoders(name):
    hub_name = references.HUB[name][0]
    assert workload.TEXT_FEATURES[hub_name] == TextEncoder(references.locate(name, None, "text"), 8).features
    if hub_name in workload.IMAGE_ENCODERS:
        assert workload.IMAGE_ENCODERS[hub_name] == describe_checkpoint(ImageConfig(encoder=hub_name, size=224)).spec


def test_an_array_counts_until_its_last_use():
    def chain(x):
        return jax.lax.sin(jax.lax.cos(jax.lax.exp(x)))

    def kept(x):
        return jax.lax.sin(jax.lax.cos(first := jax.lax.exp(x))), first

    assert [plan.peak_bytes(jax.make_jaxpr(each)(np.zeros(25, "f")).jaxpr) for each in (chain, kept)] == [200, 300]


@pytest.mark.parametrize(("name", "slices"), PODS[1:])
def test_the_recipe_is_estimated_to_fit_each_pod(name, slices):
    assert estimate(name, slices).fits


def test_the_estimate_for_a_v5e_pod_has_not_grown():
    found = estimate("v5e-256")
    assert found.fits
    assert found.peak == pytest.approx(3.96 * GIB, rel=0.02)


def test_five_billion_weights_fit_a_v5e_pod_only_through_fsdp():
    sizes = {"model.width": 3072, "model.heads": 24, "model.depth": 32}
    assert [estimate("v5e-256", **sizes, fsdp=each).fits for each in ("auto", 1)] == [True, False]


def costs_of(name="v5e-256", slices=1, **overrides):
    target, config = Target.parse(name, slices), load_config("lbm_450m", overrides)
    with devices.assuming("tpu"):
        work = Workload.of(config, target.chips, group=target.fsdp_group(config.fsdp))
    return costs.step_costs(work, target, 0.4)


def test_the_plan_names_what_bounds_a_step():
    recipe = costs_of()
    assert recipe.bound == "matmuls"
    assert recipe.bucket < recipe.seconds  # So it needs at most 5,000 requests a second.
    assert costs_of(fsdp=1).optimizer == pytest.approx(256 * recipe.optimizer)
    assert costs_of(**{"optimizer.freeze_encoder": True}).collectives < 0.95 * recipe.collectives
    changes = {"bucket": {"block_frames": 1}, "loader": {"workers": 0}, "collectives": {"microbatch": 1}}
    assert [costs_of(**each).bound for each in changes.values()] == list(changes)


def test_an_absurd_batch_does_not_fit(capsys, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    assert main(["plan", "lbm_450m", "--target=v5e-256", "--config.batch_size=2560000", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["fits"], report["bytes_per_chip"]) == (False, 16 * GIB)
    assert report["trainable_params"] == pytest.approx(450e6, rel=0.02)


def test_a_plan_for_gpus_says_that_it_is_an_estimate(capsys, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    assert main(["plan", "tiny", "--target=h100-8"]) == 0
    assert "an estimate" in capsys.readouterr().out


def test_the_step_lowers_for_a_tpu_in_bfloat16():
    with devices.assuming("tpu"):
        work = Workload.of(load_config("lbm_450m", {"batch_size": 10}), 1)
        trainer = Trainer(work.skeleton, work.config, sharding.make_mesh(1, 10))
        text = trainer.step.trace(trainer.abstract_state, *work.inputs(1)).lower(lowering_platforms=("tpu",)).as_text()
    assert "768x3072xbf16" in text
    exact = [line for line in text.splitlines() if "dot_general" in line and "HIGHEST" in line]
    assert any("x196xf32>, tensor<196x2xf32>" in line for line in exact)  # The keypoints' coordinates.
    assert any("x128xf32>" in line for line in exact)  # The output head.


@pytest.mark.slow
def test_the_cpus_compiler_agrees_with_the_estimate_for_one_chips_share():
    with devices.assuming("tpu"):  # As a plan builds it, with every stack scanned.
        work = Workload.of(load_config("lbm_450m", {"batch_size": 10, "model.dtype": "float32"}), 1)
        compiled = plan.compile_for(work, jax.devices(), 16 * GIB)
        assert compiled.peak == pytest.approx(plan.estimate(work, 0).peak, rel=0.1)
    assert compiled.peak < 16 * GIB


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("libtpu"), reason="needs the TPU's compiler: make setup EXTRA=tpu")
def test_the_tpus_compiler_fits_the_recipe_on_a_v5e_pod():
    command = [sys.executable, "-m", "lbm_jax", "plan", "lbm_450m", "--target=v5e-256", "--json"]
    report = json.loads(subprocess.check_output(command))
    assert (report["memory_method"], report["fits"]) == ("compiled", True)
