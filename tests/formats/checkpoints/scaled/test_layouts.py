"""Reading each tool's layout, from checkpoints built as its documentation describes."""

import json
import pickle

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn, float8_e5m2
from safetensors.numpy import save_file
from support.scaled import powers, spread, unpacked
from support.tensor_files import header_of

import narrowcast
from narrowcast import InputError
from narrowcast.formats.checkpoints.scaled.layouts import decoded
from narrowcast.numeric.formats import format_of
from narrowcast.storage import stream
from narrowcast.storage.tensor import Tensor

RANDOM = np.random.default_rng(0)
NORM = {"norm.weight": np.ones(4, bfloat16)}


def codes(*shape, dtype=float8_e4m3fn):
    return RANDOM.normal(0, 50, shape).astype(dtype)


def pairs(*shape):
    return RANDOM.integers(0, 256, shape, np.uint8)


def scales(*shape, dtype=np.float32):
    return np.asarray(RANDOM.uniform(0.5, 2, shape)).astype(dtype)


def exponents(*shape):
    return RANDOM.integers(120, 130, shape, np.uint8)


def text(document):
    return np.frombuffer(json.dumps(document).encode(), np.uint8)


def read(arrays, config=None):
    held = [Tensor(k, format_of(v.dtype), v.shape, v.tobytes()) for k, v in arrays.items()]
    return {tensor.name: tensor for tensor in decoded(held, config or {}, {})}


def assert_decodes(arrays, expected, config=None, name="a.weight"):
    found = read(arrays | NORM, config)
    assert list(found) == [name, "norm.weight"]
    tensor = pickle.loads(pickle.dumps(found[name]))
    np.testing.assert_allclose(tensor.read(), expected, rtol=2e-7, strict=False)
    assert tensor.shape == expected.shape
    return tensor


@pytest.mark.parametrize(
    ("scale", "grid", "block", "stated", "kind"),
    [
        ("weight_scale_inv", (2, 3), (128, 128), None, "fp8-block"),
        ("weight_scale_inv", (4, 5), (64, 64), [64, 64], "scaled e4m3fn"),
        ("weight_scale_inv", (2, 2), (100, 150), None, "scaled e4m3fn"),
        ("scale", (2, 3), (128, 128), None, "fp8-block"),
        ("weight_scale", (200, 1), (1, 0), None, "fp8-channel"),
        ("weight_scale", (200,), (1, 0), None, "fp8-channel"),
        ("weight_scale", (), (0, 0), None, "scaled e4m3fn"),
        ("qscale_weight", (), (0, 0), None, "scaled e4m3fn"),
        ("scale_weight", (1,), (0, 0), None, "scaled e4m3fn"),
    ],
)
def test_float8(scale, grid, block, stated, kind):
    weight, factors = codes(200, 300), scales(*grid)
    full = spread(factors if grid[1:] else factors.reshape(-1, 1), weight.shape, block)
    arrays = {"a.weight": weight, f"a.{scale}": factors, "a.input_scale": scales()}
    config = {"quantization_config": {"quant_method": "fp8", "weight_block_size": stated}}
    tensor = assert_decodes(arrays, weight.astype(float) * full, config)
    assert (tensor.stored_type, tensor.stored_bytes) == (kind, weight.nbytes + factors.nbytes)


def test_stacked_experts_have_ragged_blocks_each():
    weight, factors = codes(3, 130, 140), scales(3, 2, 2, dtype=bfloat16)
    expected = weight.astype(float) * spread(factors, weight.shape, (128, 128))
    assert_decodes({"e.up": weight, "e.up_scale_inv": factors}, expected, name="e.up")


def test_deepseeks_experts_are_pairs_in_int8():
    packed, factors = pairs(4, 32), exponents(4, 2)
    expected = unpacked(packed) * spread(powers(factors), (4, 64), (1, 32))
    assert_decodes({"a.weight": packed.view(np.int8), "a.scale": factors}, expected)


def test_modelopts_blocks_have_four_axes():
    weight, factors = codes(256, 384), scales(2, 3)
    expected = weight.astype(float) * spread(factors, weight.shape, (128, 128))
    assert_decodes({"a.weight": weight, "a.weight_scale": factors[:, None, :, None]}, expected)


def test_fbgemms_stacks_have_a_scale_for_each_output():
    weight, factors = codes(2, 8, 8), scales(2, 8, 1)
    arrays, config = (
        {"down_proj": weight, "down_proj_scale": factors},
        {"quant_method": "fbgemm_fp8"},
    )
    expected = weight.astype(float) * factors.swapaxes(1, 2)
    assert_decodes(arrays, expected, {"quantization_config": config}, "down_proj")


def test_a_learned_tensor_with_the_name_of_a_scale_is_kept():
    others = {"attn.q_scale": scales(32), "attn.k_scale": scales(), "attn.v_scale": scales(4, 1, 1)}
    assert list(read(FP8 | others)) == ["a.weight", "attn.q_scale"]


def test_comfyui():
    weight, factor = codes(4, 3, 3, 3, dtype=float8_e5m2), scales()
    arrays = {"a.weight": weight, "a.scale_weight": factor, "a.scale_input": scales()}
    expected = weight.astype(float) * factor
    assert_decodes(arrays | {"model.scaled_fp8": codes(2)}, expected)
    marker = {"a.comfy_quant": text({"format": "float8_e5m2"})}
    assert_decodes({"a.weight": weight.view(np.uint8), "a.weight_scale": factor} | marker, expected)
    bias = codes(4)
    assert (read(arrays | {"a.bias": bias})["a.bias"].read() == bias.astype(float)).all()


def test_modelopt_multiplies_by_its_global_scale_and_compressed_tensors_divides():
    packed, factors, whole = pairs(6, 24), scales(6, 3, dtype=float8_e4m3fn), scales(1)
    values = unpacked(packed) * spread(factors, (6, 48), (1, 16))
    arrays = {"a.weight": packed, "a.weight_scale": factors, "a.weight_scale_2": whole}
    assert assert_decodes(arrays, values * whole).stored_type == "nvfp4"
    arrays = {"a.weight_packed": packed, "a.weight_scale": factors, "a.weight_global_scale": whole}
    assert_decodes(arrays, values / whole)


@pytest.mark.parametrize("shape", [(2, 6, 3), (2, 700, 50)])
def test_gpt_oss_is_transposed(shape, tmp_path):
    blocks, factors = pairs(*shape, 16), exponents(*shape)
    values = (unpacked(blocks) * powers(factors)[..., None]).reshape(*shape[:2], -1)
    assert_decodes({"w.blocks": blocks, "w.scales": factors}, values, name="w")
    expected = values.swapaxes(1, 2)
    tensor = assert_decodes({"w_blocks": blocks, "w_scales": factors}, expected, name="w")
    stream.write(tmp_path / "out", [tensor])
    assert (np.fromfile(tmp_path / "out", np.float32) == expected.ravel()).all()


def test_chunks_may_start_and_end_anywhere(tmp_path):
    weight, factors = codes(700, 1001), scales(6, 8)
    tensor = read({"a.weight": weight, "a.weight_scale_inv": factors})["a.weight"]
    stream.write(tmp_path / "out", [tensor])
    expected = weight.astype(float) * spread(factors, weight.shape, (128, 128))
    assert (np.fromfile(tmp_path / "out", np.float32) == expected.astype("f4").ravel()).all()


FP8 = {"a.weight": codes(4, 32), "a.weight_scale": scales(4, 1)}
NVFP4 = {"a.weight": pairs(4, 16), "a.weight_scale": scales(4, 2, dtype=float8_e4m3fn)}
WHOLE = {"a.weight_scale_2": scales()}


def described(**entries):
    return {"text_config": {"quantization_config": entries}}


@pytest.mark.parametrize(
    ("arrays", "config", "message"),
    [
        (FP8 | {"b.weight": codes(4, 32)}, None, "scales of 'b.weight' are missing"),
        ({"w_blocks": pairs(2, 3, 16)}, None, "scales of 'w_blocks' are missing"),
        (NVFP4, None, "'a.weight_scale_2' is missing"),
        (NVFP4 | {"a.weight_scale_2": np.zeros((), "f4")}, None, "'a.weight_scale_2' is 0.0"),
        (NVFP4 | WHOLE | {"a.pre_quant_scale": scales(32)}, None, "'a.pre_quant_scale'"),
        (NVFP4 | WHOLE | {"a.comfy_quant": text({"format": "nvfp4"})}, None, "ComfyUI's 'nvfp4'"),
        (FP8 | {"a.comfy_quant": text([1])}, None, "malformed"),
        (FP8 | {"a.weight_scale": scales(3, 5)}, None, r"has shape \(3, 5\)"),
        (FP8 | {"a.weight_scale": scales(2, 2)}, described(weight_block_size=[8, 8]), "has shape"),
        (FP8 | {"b.weight_scale": scales(4, 1)}, None, "'b.weight_scale' has no float codes"),
        (FP8 | {"a.weight": pairs(4, 32)}, None, "uint8 with float32 scales"),
        (FP8 | {"a.weight": pairs(4, 32).view(np.int8)}, None, "int8 with float32 scales"),
        ({"a.weight": pairs(4, 32).view("i1"), "a.weight_scale": exponents(4, 1)}, None, "int8"),
        ({"a.qweight": np.ones((4, 4), np.int32)}, None, "'a.qweight' holds int32 codes"),
        (FP8, described(quant_method="gptq"), "'gptq' quantized it"),
        (FP8, described(transform_config={"config_groups": {"u": 1}}), "rotated"),
    ],
)
def test_refusals(arrays, config, message):
    with pytest.raises(InputError, match=message):
        read(arrays, config)


def test_a_wide_model_is_left_alone():
    arrays = NORM | {"mask": pairs(3, 3), "a.input_scale": scales(), "norm.scale": scales(4)}
    assert list(read(arrays)) == list(arrays)


def test_descriptions_are_dropped(tmp_path):
    config = described(quant_method="fp8") | {"quantization_config": {}, "layers": 2}
    (source := tmp_path / "m").mkdir()
    (source / "config.json").write_text(json.dumps(config))
    save_file(FP8, source / "model.safetensors", {"format": "pt", "_quantization_metadata": "{}"})
    out = narrowcast.convert(source, to="float32", dequantize=True).destination
    assert json.loads((out / "config.json").read_text()) == {"text_config": {}, "layers": 2}
    assert header_of(out / "model.safetensors")["__metadata__"] == {"format": "pt"}


@pytest.mark.parametrize("scale", [np.float32(np.nan), np.float32(np.inf), np.uint8(255)])
def test_scales_that_are_no_numbers_are_refused(scale):
    found = read({"a.weight": codes(4, 32), "a.weight_scale": np.full((4, 1), scale)})
    with pytest.raises(InputError, match=r"'a\.weight_scale' hold NaN"):
        found["a.weight"].read()
