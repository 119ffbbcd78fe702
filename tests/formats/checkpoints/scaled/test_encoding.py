"""Checkpoints to scaled formats and back, through the API."""

import json
import re

import numpy as np
import pytest
from ml_dtypes import bfloat16
from support.scaled import compressed_weight, relative_error
from support.tensor_files import make_checkpoint, read_safetensors, tree, weights

import narrowcast
from narrowcast import InputError
from narrowcast.formats.checkpoints.scaled.layers import Unscaled
from narrowcast.numeric.encodings import SCALED
from narrowcast.reasons import Why

Q, K, V = (f"model.layers.0.self_attn.{name}_proj.weight" for name in "qkv")
EXPERT = "model.layers.0.mlp.experts.0.down_proj.weight"
WIDE = {
    "model.embed_tokens.weight": Unscaled.EMBEDDING,
    "model.layers.0.mlp.gate.weight": Unscaled.ROUTER,
    "model.query_feat.weight": Unscaled.UNKNOWN,
    "lm_head.weight": Unscaled.HEAD,
}
NORM = "model.norm.weight"


def model(folder, dtype=bfloat16, **changed):
    first = {Q: weights(200, 160), EXPERT: weights(64, 96, seed=1), NORM: weights(160)}
    second = {K: 8 * weights(40, 160, seed=2), V: weights(40, 160, seed=3)}
    second |= {name: weights(8, 160) for name in WIDE}
    first, second = ({k: changed.pop(k, v) for k, v in s.items()} for s in (first, second))
    shards = [{k: v.astype(dtype) for k, v in s.items()} for s in (first, second | changed)]
    return make_checkpoint(folder, shards, {"dtype": np.dtype(dtype).name})


def stored(folder):
    """All tensors, once the index has proved true."""
    shards = {path.name: read_safetensors(path) for path in folder.glob("*.safetensors")}
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    assert index["weight_map"] == {name: file for file in shards for name in shards[file]}
    found = {name: array for shard in shards.values() for name, array in shard.items()}
    assert index["metadata"]["total_size"] == sum(array.nbytes for array in found.values())
    return found


def config(folder):
    return json.loads((folder / "config.json").read_text())


def is_ignored(folder, weight):
    layer, patterns = (
        weight.removesuffix(".weight"),
        config(folder)["quantization_config"]["ignore"],
    )
    return any(re.match(p[3:], layer) if p.startswith("re:") else p == layer for p in patterns)


def causes(report):
    return {d.name: d.cause and d.cause.kind for d in report.decisions}


@pytest.mark.parametrize("name", SCALED)
def test_there_and_back(name, tmp_path):
    source, small, back = model(tmp_path / "in"), tmp_path / "small", tmp_path / "back"
    report = narrowcast.convert(source, small, to=name)
    assert causes(report) == WIDE | {NORM: Unscaled.NORM} | dict.fromkeys([Q, K, V, EXPERT])
    narrowcast.convert(small, back, to="bfloat16", dequantize=True)
    before, codes, after = stored(source), stored(small), stored(back)
    differences = {d.name: d.error for d in narrowcast.compare(source, small).differences}
    for decision in report.decisions:
        weight = decision.name
        if decision.converted:
            values = compressed_weight(codes, weight, SCALED[decision.after].block)
            error = relative_error(values, before[weight])
            assert error < SCALED[name].tolerance / 2 and not is_ignored(small, weight)
            assert decision.error == pytest.approx(error, rel=1e-4)
            assert differences[weight] == pytest.approx(error, rel=1e-4)
            assert after[weight].tobytes() == values.astype(bfloat16).tobytes()
        else:
            assert before[weight].tobytes() == codes[weight].tobytes() == after[weight].tobytes()
            assert is_ignored(small, weight)
    assert after.keys() == before.keys() and config(back) == config(source)
    assert narrowcast.compare(source, small).passed
    facts = {tensor.name: tensor for tensor in narrowcast.inspect(small).tensors}
    assert (facts[EXPERT].type, facts[Q].shape) == (name, (200, 160))


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_weights_of_many_chunks_with_odd_sides(dtype, tmp_path):
    values = weights(1301, 1027)
    source = model(tmp_path / "in", dtype, **{EXPERT: values})
    narrowcast.convert(source, tmp_path / "out", to="fp8-block")
    found = compressed_weight(stored(tmp_path / "out"), EXPERT, (128, 128))
    assert relative_error(found, values) < 0.03


def test_fused_weights_share_a_global_scale_across_shards(tmp_path):
    narrowcast.convert(model(tmp_path / "in"), tmp_path / "out", to="nvfp4")
    scales = [stored(tmp_path / "out")[f"{name}_global_scale"] for name in (Q, K, V, EXPERT)]
    assert scales[0] == scales[1] == scales[2] != scales[3]


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        (np.where(np.eye(40, 160), np.nan, 1), Unscaled.NONFINITE),
        (np.where(np.eye(40, 160), -np.inf, 1), Unscaled.NONFINITE),
        (np.full((40, 160), 3e38), Why.OVERFLOW),
        (1e-5 * weights(40, 160), Why.UNDERFLOW),
        (weights(40, 24), Unscaled.RAGGED),
    ],
)
def test_what_does_not_fit_stays_wide_with_those_fused_to_it(values, cause, tmp_path):
    source, out = model(tmp_path / "in", **{V: values}), tmp_path / "out"
    found = causes(narrowcast.convert(source, out, to="nvfp4", force=V))
    assert [found[name] for name in (V, Q, K, EXPERT)] == [cause, *[Unscaled.FUSED] * 2, None]
    assert stored(out)[V].tobytes() == stored(source)[V].tobytes() and is_ignored(out, Q)


@pytest.mark.parametrize("name", SCALED)
def test_zeros_stay_zeros(name, tmp_path):
    narrowcast.convert(
        model(tmp_path / "in", **{EXPERT: np.zeros((4, 32))}), tmp_path / "o", to=name
    )
    assert not compressed_weight(stored(tmp_path / "o"), EXPERT, SCALED[name].block).any()


def test_overrides_and_a_second_target(tmp_path):
    source, out = model(tmp_path / "in", "float32"), tmp_path / "out"
    report = narrowcast.convert(
        source, out, to=["mxfp4", "bf16"], keep="*experts*", force="lm_head*"
    )
    after = {decision.name: decision.after for decision in report.decisions}
    assert (after[EXPERT], after["lm_head.weight"], after[NORM]) == ("float32", "mxfp4", "bfloat16")
    assert is_ignored(out, EXPERT) and not is_ignored(out, "lm_head.weight")


def test_ignored_layers_match_under_any_prefix_and_no_others(tmp_path):
    other = EXPERT.replace("layers.0", "layers.10")
    source, out = model(tmp_path / "in", **{other: weights(8, 32)}), tmp_path / "out"
    narrowcast.convert(source, out, to="mxfp8", keep=EXPERT)
    assert is_ignored(out, EXPERT.replace("model.", "model.language_model."))
    assert not is_ignored(out, other)


def test_a_quantized_model_is_converted_only_when_asked_to_dequantize(tmp_path):
    source, small, out = model(tmp_path / "in"), tmp_path / "small", tmp_path / "out"
    narrowcast.convert(source, small, to="fp8-block")
    with pytest.raises(InputError, match="add --dequantize"):
        narrowcast.convert(small, out, to="nvfp4")
    narrowcast.convert(small, out, to="nvfp4", dequantize=True)
    assert config(out)["quantization_config"]["format"] == "nvfp4-pack-quantized"
    assert relative_error(compressed_weight(stored(out), Q, (1, 16)), stored(source)[Q]) < 0.1


def test_other_roundings_are_refused(tmp_path):
    with pytest.raises(narrowcast.UsageError, match="leave out --rounding"):
        narrowcast.convert(model(tmp_path / "in"), to="mxfp4", rounding="up")


def test_dequantizing_needs_a_float_target(tmp_path):
    with pytest.raises(narrowcast.UsageError, match="needs a float type"):
        narrowcast.convert(model(tmp_path / "in"), to="int32", dequantize=True)


def test_conv1d_layers_are_not_linear(tmp_path):
    layers = {"h.0.attn.c_attn.weight": weights(32, 96), "h.0.attn.c_proj.weight": weights(32, 32)}
    with pytest.raises(InputError, match=r"nothing can become mxfp8.*Conv1D"):
        narrowcast.convert(make_checkpoint(tmp_path / "in", [layers]), tmp_path / "o", to="mxfp8")
    assert not (tmp_path / "o").exists()


def test_dask_gives_the_same_files(tmp_path):
    distributed, source = pytest.importorskip("distributed"), model(tmp_path / "in")
    with distributed.Client(
        processes=False, protocol="inproc://", dashboard_address=None
    ) as client:
        for name, executor in {"here": None, "there": client.get_executor(pure=False)}.items():
            small, back = tmp_path / name / "small", tmp_path / name / "back"
            small.parent.mkdir()
            narrowcast.convert(source, small, to="nvfp4", executor=executor)
            narrowcast.convert(small, back, to="bfloat16", dequantize=True, executor=executor)
    assert tree(tmp_path / "here") == tree(tmp_path / "there")


@pytest.mark.parametrize("name", SCALED)
def test_transformers_loads_the_weights_that_we_decode(name, tmp_path):
    pytest.importorskip("compressed_tensors")
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 128, "intermediate_size": 384, "num_attention_heads": 2}
    shape = transformers.LlamaConfig(vocab_size=99, num_hidden_layers=1, **sizes)
    transformers.LlamaForCausalLM(shape).bfloat16().save_pretrained(tmp_path / "in")
    narrowcast.convert(tmp_path / "in", tmp_path / "small", to=name, verify=False)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "small",
        quantization_config=transformers.CompressedTensorsConfig(dequantize=True),
    ).state_dict()
    narrowcast.convert(
        tmp_path / "small", tmp_path / "back", to="bf16", dequantize=True, verify=False
    )
    for weight, values in read_safetensors(tmp_path / "back" / "model.safetensors").items():
        assert (loaded[weight].float().numpy() == values.astype(np.float32)).all()


STACKS = ("model.layers.0.mlp.experts.gate_up_proj", "model.layers.0.mlp.experts.down_proj")


def stacked_model(folder, model_type):
    stacks = dict(zip(STACKS, (weights(3, 640, 160), weights(3, 160, 320, seed=1)), strict=True))
    if model_type == "llama4":
        stacks = {name: stack.swapaxes(1, 2).copy() for name, stack in stacks.items()}
    return make_checkpoint(folder, [stacks, {Q: weights(32, 160)}], {"model_type": model_type})


@pytest.mark.parametrize("name", ["fp8-block", "nvfp4"])
@pytest.mark.parametrize("model_type", ["llama4", "qwen3_5_moe"])
def test_stacked_experts_become_layers_and_stacks_again(model_type, name, tmp_path):
    source, small, back = stacked_model(tmp_path / "in", model_type), tmp_path / "o", tmp_path / "b"
    narrowcast.convert(source, small, to=name, verify=False)
    layer = "model.layers.0.mlp.experts.2.up_proj.weight"
    found = compressed_weight(stored(small), layer, SCALED[name].block)
    assert relative_error(found, weights(3, 640, 160)[2, 320:]) < SCALED[name].tolerance / 2
    assert narrowcast.compare(source, small).passed
    narrowcast.convert(small, back, to="float32", dequantize=True, verify=False)
    assert stored(back).keys() == stored(source).keys()
    for weight, values in stored(source).items():
        assert relative_error(stored(back)[weight], values) < SCALED[name].tolerance / 2


def test_stacks_that_would_not_load_as_layers_are_refused_unless_kept(tmp_path):
    source, out = stacked_model(tmp_path / "in", "gpt_oss"), tmp_path / "out"
    with pytest.raises(InputError, match=r"--keep '\*experts\*'"):
        narrowcast.convert(source, out, to="mxfp4", verify=False)
    narrowcast.convert(source, out, to="mxfp4", keep="*experts*", verify=False)
    assert is_ignored(out, EXPERT) and not is_ignored(out, Q)
    with pytest.raises(InputError, match="Llama 4"):
        narrowcast.convert(stacked_model(tmp_path / "4", "llama4"), to="mxfp4", keep=STACKS[1])


@pytest.mark.parametrize(("columns", "quantized"), [(256, True), (160, False)])
def test_activations_are_quantized_only_in_whole_groups(columns, quantized, tmp_path):
    source = make_checkpoint(tmp_path / "in", [{Q: weights(8, columns)}])
    narrowcast.convert(source, tmp_path / "out", to="fp8-block")
    [group] = config(tmp_path / "out")["quantization_config"]["config_groups"].values()
    assert bool(group["input_activations"]) == quantized


@pytest.mark.parametrize(("rows", "after"), [((192, 128), "fp8-channel"), ((128, 72), "fp8-block")])
def test_blocks_never_straddle_fused_layers(rows, after, tmp_path):
    layers = {Q: weights(rows[0], 128), K: weights(rows[1], 128), EXPERT: weights(200, 128)}
    source = make_checkpoint(tmp_path / "in", [layers])
    report = narrowcast.convert(source, tmp_path / "out", to="fp8-block")
    assert {d.name: d.after for d in report.decisions} == {Q: after, K: after, EXPERT: "fp8-block"}
    assert narrowcast.compare(source, tmp_path / "out").passed


def test_any_layers_that_a_server_could_fuse_share_a_global_scale(tmp_path):
    layers = {
        f"h.0.mix.{name}.weight": size * weights(8, 32) for name, size in [("a", 1), ("b", 9)]
    }
    narrowcast.convert(make_checkpoint(tmp_path / "in", [layers]), tmp_path / "out", to="nvfp4")
    assert len({stored(tmp_path / "out")[f"{name}_global_scale"][0] for name in layers}) == 1


@pytest.mark.parametrize(
    ("name", "settings", "loader"),
    [
        ("base_model.model.layers.0.q_proj.lora_A.weight", {}, "PEFT"),
        ("blocks.0.to_q.weight", {"_class_name": "FluxTransformer2DModel"}, "diffusers"),
        ("linear.weight", {"in_features": 32}, "sentence-transformers"),
        ("bert.pooler.dense.weight", {}, "vLLM"),
    ],
)
def test_a_loader_that_applies_no_scales_gets_none(name, settings, loader, tmp_path):
    source = make_checkpoint(tmp_path / "in", [{name: weights(32, 32)}], settings)
    with pytest.raises(InputError, match=f"{loader} applies no scales.*bfloat16"):
        narrowcast.convert(source, to="fp8-channel")
    assert narrowcast.convert(source, to="bfloat16").decisions[0].converted


def test_a_side_model_may_stay_wide(tmp_path):
    source, out, settings = model(tmp_path / "in"), tmp_path / "out", {"in_features": 32}
    make_checkpoint(source / "2_Dense", [{"linear.weight": weights(8, 32)}], settings)
    narrowcast.convert(source, out, to="nvfp4")
    assert config(out / "2_Dense") == settings and "quantization_config" in config(out)
