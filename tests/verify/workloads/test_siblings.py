"""A model gets what the others of its export make."""

import numpy as np
import pytest
from support.onnx_models import build, normal, run
from support.workloads import (
    decoder,
    episodes,
    first_feeds,
    ids,
    passing,
    saved,
    text_model,
    tokenizer,
)

from narrowcast.formats.onnx.runner.runner import OnnxRunner
from narrowcast.verify.workloads.samples import Unsuited

ENCODED = "float[batch,source,8] encoder_hidden_states, int64[batch,source] encoder_attention_mask"
TABLE = normal(40, 8, seed=7)


@pytest.fixture
def export(tmp_path):
    """Laid out as by transformers.js, with the settings one folder up."""
    settings = {"tokenizer": tokenizer(), "config": {"decoder_start_token_id": 9}}
    saved(tmp_path, text_model(table=TABLE), "onnx/encoder_model.onnx", **settings)
    saved(tmp_path, text_model(), "onnx/encoder_model_q4.onnx")
    saved(tmp_path, decoder(ENCODED, past=""), "onnx/decoder_model.onnx")
    saved(tmp_path, decoder(ENCODED), "onnx/decoder_model_merged.onnx")
    saved(tmp_path, decoder(ENCODED), "onnx/decoder_with_past_model.onnx")
    (tmp_path / "t.txt").write_text("the bread")
    return tmp_path / "onnx"


def test_a_decoder_gets_its_encoders_outputs_and_mask(export):
    feeds = first_feeds(export / "decoder_model.onnx")[0]
    assert np.array_equal(feeds["encoder_hidden_states"][0, :3], TABLE[ids("[CLS] why does")])
    assert not feeds["encoder_attention_mask"].all()
    assert (feeds["input_ids"][:, 0] == 9).all()


@pytest.mark.parametrize(
    "name", ["decoder_model", "decoder_model_merged", "decoder_with_past_model"]
)
def test_text_reaches_every_decoder_through_the_encoder(export, name):
    [steps] = episodes(export / f"{name}.onnx", export.parent / "t.txt", origin="given")
    wanted = TABLE[ids("[CLS] the bread [SEP]")]
    assert all(np.array_equal(step.feeds["encoder_hidden_states"][0], wanted) for step in steps)
    # Without a cache, a decoder gets a whole text in one call.
    tokens = [step.feeds["input_ids"].size for step in steps]
    assert tokens == ([24] if name == "decoder_model" else [1] * 8)


def test_the_encoders_arrays_reach_the_decoder(export):
    sample = {"input_ids": [[5, 6]], "attention_mask": [[1, 1]]}
    [feeds] = first_feeds(export / "decoder_model_merged.onnx", sample)
    assert np.array_equal(feeds["encoder_hidden_states"][0], TABLE[[5, 6]])


def test_a_later_decoder_goes_on_from_the_first(export):
    prompt, token, *_ = episodes(export / "decoder_model_merged.onnx")[0]
    feeds = first_feeds(export / "decoder_with_past_model.onnx")[0]
    assert (prompt.feeds["input_ids"] == 9).all()
    assert all(np.array_equal(x, token.feeds[name]) for name, x in feeds.items())


def test_the_encoder_runs_once_until_it_changes(export, monkeypatch):
    opened, sibling = [], OnnxRunner.sibling
    monkeypatch.setattr(OnnxRunner, "sibling", lambda s, p: opened.append(p.stem) or sibling(s, p))
    for path in sorted(export.glob("decoder*")):
        episodes(path)
    assert opened == ["encoder_model", "decoder_model"]
    saved(export, text_model(table=2 * TABLE), "encoder_model.onnx")
    states = first_feeds(export / "decoder_model.onnx")[0]["encoder_hidden_states"]
    assert np.array_equal(states[0, 0], 2 * TABLE[1])


def test_a_decoder_runs_without_its_encoder_but_takes_no_text(export):
    (export / "encoder_model_q4.onnx").unlink()
    (export / "encoder_model.onnx").write_bytes(b"damaged")
    assert len(episodes(export / "decoder_model_merged.onnx")[0]) == 8
    (export / "encoder_model.onnx").unlink()
    with pytest.raises(Unsuited, match="put its encoder beside it"):
        episodes(export / "decoder_model_merged.onnx", export.parent / "t.txt")


def test_tokens_are_looked_up_by_the_model_that_embeds_them(tmp_path):
    embed = text_model("int64[b,s] input_ids", TABLE)
    saved(tmp_path, embed, "embed_tokens.onnx", tokenizer=tokenizer(False))
    model = build("g (float[b,s,8] inputs_embeds) => (float[b,s,8] y) { y = Relu(inputs_embeds) }")
    feeds = first_feeds(saved(tmp_path, model, "decoder_model_merged.onnx"))[0]
    [wanted] = run(embed, {"input_ids": np.array([ids("why does bread")])})
    assert np.array_equal(feeds["inputs_embeds"][:1, :3], wanted)


def test_a_joiner_gets_single_frames_of_the_encoder(tmp_path):
    saved(tmp_path, text_model(table=TABLE), "encoder-epoch-9.onnx")
    model = build("g (float[N,8] encoder_out) => (float[N,8] y) { y = Relu(encoder_out) }")
    frames = first_feeds(saved(tmp_path, model, "joiner-epoch-9.onnx"))[0]["encoder_out"]
    assert len(frames) > 8 and np.isin(frames, TABLE).all()


def test_a_unet_gets_the_text_encoder_of_its_pipeline(tmp_path):
    saved(tmp_path, text_model(table=TABLE), "text_encoder/model.onnx")
    (tmp_path / "tokenizer").mkdir()
    (tmp_path / "tokenizer/vocab.json").write_text(
        '{"<|startoftext|>": 7, "<|endoftext|>": 8, "why</w>": 9}'
    )
    unet = passing(
        "float[b,4,h,w] sample, float[steps] timestep, float[b,s,8] encoder_hidden_states"
    )
    feeds = first_feeds(saved(tmp_path, unet, "unet/model.onnx"))[0]
    assert np.array_equal(feeds["encoder_hidden_states"][0, :2], TABLE[[7, 9]])
    assert feeds["timestep"][0] == 999 and feeds["sample"].std() == pytest.approx(1, abs=0.05)


def test_sherpas_whisper_decoder_counts_its_offset_in_a_cache_of_fixed_size(tmp_path):
    cache, cross = "float[2,n_audio,448,1]", "float[2,n_audio,T,1] n_layer_cross_k"
    body = "{ n_layer_cross_k = Expand(one, shape) }"
    encoder = f"g (float[n_audio,80,T] mel) => ({cross}) {body}"
    saved(tmp_path, build(encoder, one=7.0, shape=np.array([2, 1, 9, 1])), "tiny-encoder.onnx")
    model = build(
        f"""g (int64[n_audio,n] tokens, {cache} in_n_layer_self_k_cache, {cross}, int64[1] offset)
        => (float[n_audio,n,51865] logits, {cache} out_n_layer_self_k_cache) {{
        e = Gather(E, tokens) logits = MatMul(e, H)
        out_n_layer_self_k_cache = Relu(in_n_layer_self_k_cache) }}""",
        E=normal(51865, 1),
        H=normal(1, 51865),
    )
    steps = episodes(saved(tmp_path, model, "tiny-decoder.onnx"))[0]
    assert steps[0].feeds["tokens"].tolist() == [[50258, 50259, 50359, 50363]]
    assert [step.feeds["offset"].item() for step in steps[:3]] == [0, 4, 5]
    assert (steps[2].feeds["n_layer_cross_k"] == 7).all()
