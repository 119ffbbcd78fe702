"""Folders are run in transformers, which also judges the results here."""

import json

import numpy as np
import pytest
import soundfile
import tokenizers
from PIL import Image

import narrowcast
from narrowcast import InputError, ToleranceError, UnverifiedError
from narrowcast.report import findings

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
safetensors = pytest.importorskip("safetensors.torch")

SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4}
TEXT = SIZES | {"vocab_size": 200, "num_key_value_heads": 4, "head_dim": 16}
CAUSAL = transformers.AutoModelForCausalLM
IDS = torch.arange(3, 100)[None]


def saved(tmp_path, kind="llama", dtype=torch.float32, change=lambda model: None, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **TEXT, **settings)
    model = CAUSAL.from_config(config)
    with torch.no_grad():
        change(model)
    model.to(dtype).save_pretrained(tmp_path / "m")
    return tmp_path / "m"


def configured(folder, **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    if changes:
        (folder / "config.json").write_text(json.dumps(config))
    return config


def logits(folder):
    with torch.no_grad():
        return CAUSAL.from_pretrained(folder)(IDS).logits


def test_the_config_says_float16_once_a_run_has_shown_it(tmp_path):
    source = saved(tmp_path)
    state = torch.get_rng_state()
    report = narrowcast.convert(source)
    assert torch.equal(state, torch.get_rng_state())
    assert report.verified and "next-token" in report.verification.outputs[0].measure
    got = logits(report.destination)
    assert got.dtype == torch.float16 and torch.allclose(got.float(), logits(source), atol=2e-3)


def test_the_layer_that_overflows_is_named_and_the_type_kept(tmp_path):
    def change(model):
        model.model.layers[1].post_feedforward_layernorm.weight[:] = 40_000

    report = narrowcast.convert(saved(tmp_path, "gemma3_text", torch.bfloat16, change))
    assert report.verified and configured(report.destination)["dtype"] == "bfloat16"
    assert "'model.layers.1.post_feedforward_layernorm' overflows float16" in report.notes[0]
    assert logits(report.destination).isfinite().all()


def test_a_tensor_that_loading_would_zero_keeps_the_type(tmp_path):
    def change(model):
        attention = model.model.layers[0].self_attn
        attention.v_proj.weight *= 1e-6
        attention.o_proj.weight *= 5e5

    source = saved(tmp_path, change=change)
    report = narrowcast.convert(source)
    assert report.verified and configured(report.destination)["dtype"] == "float32"
    assert torch.allclose(logits(report.destination), logits(source), atol=2e-3)


def test_an_infinity_that_the_run_never_meets_keeps_the_type(tmp_path):
    def change(model):
        model.transformer.wpe.weight[-1] = 1e6

    report = narrowcast.convert(saved(tmp_path, "gpt2", change=change))
    assert configured(report.destination)["dtype"] == "float32" and "wpe" in report.notes[0]


@pytest.mark.parametrize("to", ["float8_e4m3fn", "nvfp4"])
def test_coarse_formats_report_their_divergence(tmp_path, to):
    source = saved(tmp_path)
    report = narrowcast.convert(source, to=to)
    [found] = report.verification.outputs
    assert report.verified and "Kullback" in found.measure and 0 < found.error < 0.01
    share = f"{1 - found.top1_agreement:.0%}"
    assert findings.outcome(report)[1].endswith(f"which changes {share} of the top choices")
    assert configured(report.destination)["dtype"] == "float32"
    if to != "nvfp4":
        assert torch.allclose(logits(report.destination), logits(source), atol=0.1)
    with pytest.raises(ToleranceError, match="nothing was written") as caught:
        narrowcast.convert(source, tmp_path / "strict", to=to, tolerance=1e-14)
    assert not (tmp_path / "strict").exists() and caught.value.report.verification.outputs


def test_the_users_inputs_and_measure(tmp_path):
    source, seen = saved(tmp_path), []

    def measure(original, converted):
        seen.append(original["logits"])
        return np.abs(original["logits"] - converted["logits"]).max()

    report = narrowcast.convert(source, inputs={"input_ids": IDS.numpy()}, measure=measure)
    assert report.verified and report.verification.inputs == "given"
    assert np.allclose(seen[0], logits(source), atol=1e-5)
    (tmp_path / "a.txt").write_text("No tokenizer is there.")
    with pytest.raises(InputError, match="from text"):
        narrowcast.convert(source, tmp_path / "other", inputs=tmp_path / "a.txt")


@pytest.mark.parametrize("kind", ["own", "llama"])
def test_a_repositorys_code_is_never_run(tmp_path, kind):
    source = saved(tmp_path)
    (source / "code.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    classes = dict.fromkeys(("AutoConfig", "AutoModelForCausalLM"), "code.Own")
    configured(source, model_type=kind, auto_map=classes, attn_implementation="some/kernel")
    tokenizer = {"auto_map": {"AutoTokenizer": ["code.Own", None]}}
    (source / "tokenizer_config.json").write_text(json.dumps(tokenizer))
    report = narrowcast.convert(source)
    assert not (tmp_path / "ran").exists() and report.verified == (kind == "llama")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"vocab_size": 10**12}, "too large to run"),
        ({"num_hidden_layers": 600}, "do not fit"),
        ({"num_hidden_layers": 3, "architectures": None}, "do not fit"),
        ({"hidden_size": 32}, "cannot load"),
    ],
)
def test_a_model_that_cannot_be_run_says_so_and_keeps_its_type(tmp_path, changes, cause):
    configured(source := saved(tmp_path), **changes)
    report = narrowcast.convert(source)
    assert report.verification.status == "skipped" and cause in report.verification.reason
    assert configured(report.destination)["dtype"] == "float32"
    with pytest.raises(UnverifiedError, match=cause):
        narrowcast.convert(source, tmp_path / "other", tolerance=0.1)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("vit", SIZES | {"image_size": 32}),
        ("t5", {"d_model": 32, "d_ff": 32, "num_layers": 1, "vocab_size": 99}),
        ("wav2vec2", SIZES | {"conv_dim": [8] * 7}),
        ("clip", {"text_config": SIZES, "vision_config": SIZES | {"image_size": 64}}),
    ],
)
def test_pictures_sound_and_models_of_two_parts(tmp_path, kind, settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **settings)
    transformers.AutoModel.from_config(config).save_pretrained(tmp_path / "m")
    report = narrowcast.convert(tmp_path / "m", tolerance=0.05)
    assert report.verified and configured(report.destination)["dtype"] == "float16"


def with_words(folder, count=10):
    words = {"?": 0, "bread": 1, "dog": 2} | {f"w{number}": number for number in range(3, count)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("token", "text"),
    [(1, "w3 w4"), (2, "w3 w4\n" * 30 + "dog"), (2, "w3 " * 300 + "dog")],
    ids=["built-in", "last line", "past the context"],
)
def test_the_users_text_only_adds_evidence(tmp_path, token, text):
    def overflow_on_the_token(model):
        table, mlp = model.model.embed_tokens.weight, model.model.layers[0].mlp
        table[:, 0], table[token, 0] = 0, 1000
        model.model.layers[0].self_attn.o_proj.weight[:] = 0
        mlp.gate_proj.weight[0, 0] = mlp.up_proj.weight[0, 0] = 40

    source = with_words(saved(tmp_path, change=overflow_on_the_token, max_position_embeddings=64))
    (tmp_path / "a.txt").write_text(text)
    report = narrowcast.convert(source, inputs=tmp_path / "a.txt")
    assert configured(report.destination)["dtype"] == "float32" and "overflows" in report.notes[-1]


def test_a_text_that_does_not_fit_is_refused_and_a_picture_beside_texts_named(tmp_path):
    source, samples = with_words(saved(tmp_path), 300), tmp_path / "samples"
    samples.mkdir()
    (samples / "a.txt").write_text("w3 w299")
    with pytest.raises(InputError, match=r"a\.txt: the tokenizer gives the token 299"):
        narrowcast.convert(source, inputs=samples)
    (samples / "a.txt").write_text("w3 w4")
    Image.new("RGB", (8, 8)).save(samples / "logo.png")
    assert "logo.png" in narrowcast.convert(source, inputs=samples).notes[0]


def test_all_of_a_long_recording_is_run(tmp_path):
    sizes = SIZES | {"conv_dim": [8] * 7, "conv_stride": [5, 4, 4, 4, 2, 2, 2]}
    transformers.Wav2Vec2Model(transformers.Wav2Vec2Config(**sizes)).save_pretrained(tmp_path / "m")
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(tmp_path / "m")
    soundfile.write(tmp_path / "a.wav", np.random.default_rng(0).normal(0, 0.1, 70 * 16000), 16000)
    frames = []

    def measure(original, converted):
        frames.append(original["last_hidden_state"].shape[1])
        return 0

    narrowcast.convert(tmp_path / "m", inputs=tmp_path / "a.wav", measure=measure)
    assert sum(frames) == pytest.approx(70 * 16000 / 2560, abs=6)


def without(folder, name):
    tensors = safetensors.load_file(folder / "model.safetensors")
    kept = {key: values.clone() for key, values in tensors.items() if name not in key}
    safetensors.save_file(kept, folder / "model.safetensors", {"format": "pt"})
    return folder


def test_missing_weights_are_refused_if_every_output_needs_them(tmp_path):
    source = without(saved(tmp_path), "1.mlp.up_proj")
    with pytest.raises(InputError, match=r"lacks the weights .*up_proj.*--no-verify"):
        narrowcast.convert(source)
    assert not narrowcast.convert(source, verify=False).verified

    transformers.BertModel(transformers.BertConfig(**TEXT)).save_pretrained(tmp_path / "bert")
    report = narrowcast.convert(without(tmp_path / "bert", "pooler"))
    assert report.verified and "pooler" in report.notes[0]
    assert [found.name for found in report.verification.outputs] == ["last_hidden_state"]


@pytest.mark.parametrize(("labels", "bias"), [(8, 0), (2, 5)])
def test_a_constant_is_not_verified_at_any_tolerance(tmp_path, labels, bias):
    torch.manual_seed(0)
    config = transformers.BertConfig(num_labels=labels, **TEXT)
    model = transformers.BertForSequenceClassification(config)
    with torch.no_grad():  # a dead input with a large weight, in each block
        model.bert.encoder.layer[-1].output.LayerNorm.weight[::16] = 0
        model.bert.pooler.dense.weight[:, ::16] = 4
        model.classifier.bias[0] = bias
    model.save_pretrained(tmp_path / "m")
    with pytest.raises(ToleranceError, match="no better than a constant"):
        narrowcast.convert(tmp_path / "m", to="nvfp4", tolerance=10, force="*pooler*")


def test_what_the_loader_reads_wrongly_is_refused(tmp_path):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    source = saved(tmp_path, "qwen3_moe", torch.bfloat16, **experts)
    with pytest.raises(ToleranceError, match=r"wrong values for .*experts.* or mxfp4"):
        narrowcast.convert(source, to="nvfp4")
    assert narrowcast.convert(source, to="mxfp4").verified


def test_the_line_that_loads_it_is_given_and_works(tmp_path):
    source = saved(tmp_path)  # compressed-tensors unpacks to bfloat16, whatever the model's type
    report = narrowcast.convert(source, to="nvfp4")
    line = report.notes[-1].removeprefix("Load it with ").removesuffix(".")
    names = {"folder": report.destination, "from_pretrained": CAUSAL.from_pretrained}
    model = eval(line, names | {"CompressedTensorsConfig": transformers.CompressedTensorsConfig})
    assert report.verified and torch.allclose(model(IDS).logits, logits(source), atol=0.2)


@pytest.mark.parametrize(("name", "is_found"), [("model.fp32", True), ("model-old", False)])
def test_the_files_that_from_pretrained_finds_are_run(tmp_path, name, is_found):
    source = saved(tmp_path)
    (source / "model.safetensors").rename(source / f"{name}.safetensors")
    assert narrowcast.convert(source).verified == is_found


@pytest.mark.parametrize(("outputs", "is_verified"), [(8, True), (800, False)])
def test_a_small_side_model_that_cannot_be_run_is_named(tmp_path, outputs, is_verified):
    (dense := saved(tmp_path) / "2_Dense").mkdir()
    (dense / "config.json").write_text(json.dumps({"in_features": 64, "out_features": outputs}))
    safetensors.save_file({"linear.weight": torch.randn(outputs, 64)}, dense / "model.safetensors")
    report = narrowcast.convert(dense.parent)
    assert report.verified == is_verified
    assert "2_Dense" in (report.notes[-1] if is_verified else report.verification.reason)


def test_the_advice_on_a_kept_type_works(tmp_path):
    report = narrowcast.convert(saved(tmp_path), verify=False)
    assert "To compute in float16 all the same, put that there" in report.notes[0]
    configured(report.destination, dtype="float16")
    assert logits(report.destination).dtype == torch.float16


def test_a_dequantized_folder_is_opened_too(tmp_path):
    small = narrowcast.convert(saved(tmp_path), to="fp8-channel", verify=False).destination
    assert narrowcast.convert(small, to="float32", dequantize=True).verified
    assert narrowcast.convert(small, to="bfloat16").verification.status == "skipped"
    (small / "generation_config.json").write_text('{"max_new_tokens": -1}')
    with pytest.raises(ToleranceError, match="cannot load the result"):
        narrowcast.convert(small, tmp_path / "out", to="float32", dequantize=True)


@pytest.mark.parametrize("to", ["nvfp4", "fp8-channel"])
def test_a_miss_is_repaired_by_keeping_the_costliest_layers_wide(tmp_path, to):
    def change(model):
        model.model.layers[1].mlp.down_proj.weight *= 100

    source = saved(tmp_path, dtype=torch.bfloat16, change=change)
    CAUSAL.from_pretrained(source).save_pretrained(source := tmp_path / "s", max_shard_size="50KB")
    plain = narrowcast.convert(source, to=to)
    tolerance = plain.verification.outputs[0].error * 0.7
    report = narrowcast.convert(source, tmp_path / "out", to=to, tolerance=tolerance)
    wide = [d.name for d in report.decisions if "tolerance" in d.reason]
    assert report.verified and any("layers.1.mlp" in name for name in wide) and len(wide) < 14
    assert plain.size_after < report.size_after < report.size_before
    got, want = (logits(folder).float() for folder in (report.destination, source))
    assert (got - want).norm() < (logits(plain.destination) - want).norm()


@pytest.mark.parametrize(
    ("kind", "to", "settings"),
    [
        ("phimoe", "fp8-channel", {"num_local_experts": 4}),  # renames its router
        ("zamba2", "fp8-channel", {"layers_block_type": ["hybrid"] * 2, "chunk_size": 32}),  # ties
        ("llama", "fp8-block", {}),  # two encodings
    ],
)
def test_only_what_transformers_loads_as_linear_layers_gets_scales(tmp_path, kind, to, settings):
    sizes = {name: size for name, size in TEXT.items() if name != "head_dim"} | settings
    torch.manual_seed(0)
    model = CAUSAL.from_config(transformers.AutoConfig.for_model(kind, **sizes))
    model.bfloat16().save_pretrained(tmp_path / "m")
    report = narrowcast.convert(tmp_path / "m", to=to)
    got, want = (logits(folder).float() for folder in (report.destination, tmp_path / "m"))
    assert report.verified and (got - want).norm() < 0.2 * want.norm()
