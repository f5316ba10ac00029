"""The packed form of every block type, against the `gguf` package's dequantizers."""

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qserve_gguf.tensor_types import BLOCK_TYPES, FLOAT_TYPES, BlockWeight


def test_the_table_holds_every_type_that_the_package_decodes():
    decodable = {kind.name: (kind.value, *gguf.GGML_QUANT_SIZES[kind]) for kind in gguf.quants._type_traits}
    del decodable["BF16"]
    assert {name: (kind.id, kind.values, kind.nbytes) for name, kind in BLOCK_TYPES.items()} == decodable
    assert [gguf.GGMLQuantizationType(number).name for number in FLOAT_TYPES] == ["F32", "F16", "BF16"]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # random bytes include scales that are not finite
@pytest.mark.parametrize("name", BLOCK_TYPES)
@settings(derandomize=True, deadline=None, max_examples=12)
@given(seed=st.integers(0, 2**32), count=st.integers(1, 40), blocks=st.integers(1, 5))
def test_the_packed_form_loses_nothing(name, seed, count, blocks):
    kind, random = BLOCK_TYPES[name], np.random.default_rng(seed)
    data = random.integers(256, size=(count, blocks * kind.nbytes), dtype=np.uint8)
    stored, rows = data.copy(), random.integers(count, size=count + 2)
    weight = BlockWeight(kind, data)
    want = gguf.quants.dequantize(data, gguf.GGMLQuantizationType[name])[rows]
    finite = np.isfinite(want)
    np.testing.assert_array_equal(weight.packed().dequantize(rows)[finite], want[finite])
    np.testing.assert_array_equal(weight.dequantize(rows), want)
    np.testing.assert_array_equal(data, stored)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_the_encoding_holds_every_field_in_its_narrowest_width(name):
    kind = BLOCK_TYPES[name]
    encoding, data = kind.encoding, np.random.default_rng(0).integers(256, size=(512, kind.nbytes), dtype=np.uint8)
    slab = BlockWeight(kind, data).packed().segments[0].slab(np.arange(512))
    assert 2 ** (encoding.bits - 1) <= slab.codes.max() < (len(encoding.codebook) or 2**encoding.bits)
    scales = slab.scales.astype(np.float32)
    np.testing.assert_array_equal(scales.astype(encoding.scale_dtype).astype(np.float32), scales)
    for factors in (slab.sub_scales, slab.sub_offsets):
        if factors is not None:
            signed = encoding.offset == "mid"
            assert signed or factors.min() >= 0
            assert max(int(factors.max()), -1 - int(factors.min())).bit_length() + signed == encoding.sub_bits
