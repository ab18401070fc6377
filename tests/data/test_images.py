import io

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st
from PIL import Image

from lbm_jax.data.datasets.images import decode_image


@hypothesis.given(
    st.sampled_from([(1, 1), (5, 9), (200, 150)]), st.sampled_from(["RGB", "RGBA", "L", "P"]), st.integers(0, 9)
)
def test_a_png_decodes_as_in_pillow_and_half_of_one_does_not(shape, mode, level):
    image = Image.fromarray(np.random.default_rng(level).integers(256, size=(*shape, 3), dtype=np.uint8)).convert(mode)
    image.save(file := io.BytesIO(), "PNG", compress_level=level, dpi=(90, 90))
    content = file.getvalue()
    np.testing.assert_array_equal(decode_image(content), image.convert("RGB"))
    with pytest.raises(OSError):  # noqa: PT011
        decode_image(content[: len(content) // 2])
