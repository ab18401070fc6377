"""lbm_450m at its real size, traced and lowered but never allocated."""

import jax
import numpy as np
import pytest
from jax._src.cudnn import fused_attention_stablehlo as cudnn

from benchmarks import atlas_work
from lbm_jax.model.encoders.choice import describe_checkpoint
from lbm_jax.model.encoders.vit import VitSpec
from lbm_jax.model.flops import batch_flops, count_parameters
from lbm_jax.model.layers import attention
from lbm_jax.model.objectives import FlowMatching
from lbm_jax.runtime import devices
from lbm_jax.training.config import load_config
from lbm_jax.training.sharding import make_mesh
from lbm_jax.training.step import Trainer
from tests.support import references


def test_the_configs_have_their_sizes():
    tiny, small, large = (
        count_parameters(atlas_work.skeleton(load_config(name)).shapes) for name in ("tiny", "small", "lbm_450m")
    )
    assert 10 * tiny < small < large / 3
    assert large == pytest.approx(450e6, rel=0.02)


def test_the_vit_from_scratch_has_the_sizes_of_the_pretrained_one():
    image = load_config("lbm_450m").model.image
    assert image.encoder == references.HUB["siglip-base"][0]
    references.locate("siglip-base", None, "image")  # It skips the test where the hub lacks the model.
    pretrained = describe_checkpoint(image).spec
    assert pretrained == VitSpec.from_config(image).model_copy(update={"filter": "bicubic"})


@pytest.mark.parametrize("name", ["tiny", "lbm_450m"])
def test_the_count_of_operations_agrees_with_the_compilers(name):
    """XLA also counts element-wise work, and a scan's body only once."""
    config = load_config(name, {"model.scan": False, "model.depth": 2})
    skeleton, (batch, text) = atlas_work.skeleton(config), atlas_work.random_inputs(config, 2, 1)
    weights = {path: jax.ShapeDtypeStruct(shape, "float32") for path, shape in skeleton.shapes.items()}
    forward = jax.jit(lambda weights, *inputs: FlowMatching(config.flow).compute_loss(skeleton.bind(weights), *inputs))
    counted = forward.lower(weights, batch, text, jax.random.key(0)).cost_analysis()["flops"]
    ours = batch_flops(skeleton.module.multiply_adds(config.flow.draws), batch, text) / 3
    assert (0.8 if name == "tiny" else 0.97) < ours / counted <= 1


@pytest.fixture
def as_on_an_h100(monkeypatch):
    monkeypatch.setattr(devices, "is_ampere_or_later", lambda: True)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91200)
    monkeypatch.setattr(cudnn, "check_compute_capability", lambda capability: float(capability) <= 9)


def lowered_step(platform, overrides):
    config = load_config("lbm_450m", {"batch_size": 4, "microbatch": 2} | overrides)
    trainer = Trainer(atlas_work.skeleton(config), config, make_mesh(1, 4))
    batch, text = atlas_work.random_inputs(config, 4, trainer.microbatches)
    text = jax.tree.map(lambda each: each[:, 1:], text)  # So that the context has an odd length.
    return (
        trainer.step.trace(trainer.abstract_state, *jax.device_put((batch, text)))
        .lower(lowering_platforms=(platform,))
        .as_text()
    )


@pytest.mark.usefixtures("as_on_an_h100")
@pytest.mark.parametrize("with_cudnn", [True, False])
def test_the_step_lowers_for_cuda_in_bfloat16(with_cudnn):
    text = lowered_step("cuda", {"model.cudnn": with_cudnn, "model.remat": "products" if with_cudnn else "none"})
    assert "768x3072xbf16" in text
    assert ("cudnn$fmha" in text) == with_cudnn
    assert "CustomSPMDPartitioning" not in text  # It would put an address into the compilation cache's key.


def test_long_sequences_are_attended_in_blocks_with_the_same_result_and_gradient():
    parts = np.random.default_rng(0).normal(size=(3, 2, 512, 3, 4)).astype(np.float32)
    found, expected = (
        jax.jit(jax.value_and_grad(lambda parts, kernel=kernel: (kernel(*parts) * parts[0]).sum()))(parts)
        for kernel in (attention.attend, jax.nn.dot_product_attention)
    )
    assert "scan" in str(jax.make_jaxpr(attention.attend)(*parts))
    np.testing.assert_allclose(found[0], expected[0], rtol=1e-4)
    np.testing.assert_allclose(found[1], expected[1], atol=1e-4)


def test_padding_for_cudnn_changes_no_result(monkeypatch):
    """With XLA's kernel in its place."""
    rng, reference = np.random.default_rng(0), jax.nn.dot_product_attention
    query, key, value = (rng.normal(size=(2, length, 3, 8)).astype("bfloat16") for length in (5, 7, 7))
    mask, shapes = rng.random((2, 7)) < 0.7, []
    expected = attention.attend(query, key, value, mask)

    def recording(*parts, mask, scale, implementation):
        shapes.append(mask.shape)
        return reference(*parts, mask=mask, scale=scale)

    monkeypatch.setattr(devices, "is_ampere_or_later", lambda: True)
    monkeypatch.setattr(jax.nn, "dot_product_attention", recording)
    np.testing.assert_allclose(attention.attend(query, key, value, mask).astype("f"), expected.astype("f"), atol=0.03)
    assert shapes == [(2, 1, 6, 8)]
