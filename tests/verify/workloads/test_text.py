"""Text, given and synthetic."""

import numpy as np
import pytest
from support.onnx_models import build, normal
from support.workloads import decoder, first_feeds, ids, saved, text_model, tokenizer

import narrowcast
from narrowcast.verify.workloads.text import PHONEMES

VOICE = "int64[b,n] input, int64[b] input_lengths, float[3] scales"


@pytest.fixture
def text(tmp_path):
    def written(content, encoding="utf-8"):
        (tmp_path / "t.TXT").write_bytes(content.encode(encoding))
        return tmp_path / "t.TXT"

    return written


def voice():
    return build(f"g ({VOICE}) => (float[b,n,8] y) {{ y = Gather(E, input) }}", E=normal(256, 8))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_lines_are_tokenized_and_padded_into_a_batch(tmp_path, text, encoding, end):
    path = saved(tmp_path, text_model(), tokenizer=tokenizer(), config={"pad_token_id": 14})
    [feeds] = first_feeds(path, text(f"The bread{end}a{end}{end}", encoding))
    assert feeds["input_ids"].tolist() == [ids("[CLS] a [SEP] c"), ids("[CLS] the bread [SEP]")]
    assert feeds["attention_mask"].tolist() == [[1, 1, 1, 0], [1, 1, 1, 1]]


def test_paragraphs_are_samples_and_long_ones_are_cut_to_the_models_limit(tmp_path, text):
    model, config = text_model("int64[b,s] input_ids"), {"max_position_embeddings": 5}
    path = saved(tmp_path, model, tokenizer=tokenizer(), config=config)
    rows = [
        f["input_ids"][0, 1:-1].tolist()
        for f in first_feeds(path, text("a\nb\n\nwhy does bread rise"))
    ]
    assert sorted(rows) == sorted(map(ids, ["a b", "why does bread", "rise"]))


def test_a_chat_model_gets_a_turn_and_its_template_is_not_run(tmp_path, text):
    template = "{% for i in range(10**12) %}<|im_start|>{{ 1 / 0 }}<|im_end|>{% endfor %}"
    path = saved(
        tmp_path,
        decoder(),
        tokenizer=tokenizer(False),
        tokenizer_config={"chat_template": template},
    )
    [given] = first_feeds(path, text("bread"))
    assert given["input_ids"].tolist() == [
        ids("<|im_start|> user bread <|im_end|> <|im_start|> assistant")
    ]
    synthetic = first_feeds(path)[0]["input_ids"][0].tolist()
    assert synthetic[:4] == ids("<|im_start|> user why does") and synthetic[-1:] == ids("assistant")
    [chat] = first_feeds(path, text("<|im_start|>user a"))
    assert chat["input_ids"].tolist() == [ids("<|im_start|> user a")]


def test_synthetic_text_is_short_with_padding_and_long(tmp_path):
    short, long, *_ = first_feeds(saved(tmp_path, text_model(), tokenizer=tokenizer()))
    assert short["input_ids"][0, :4].tolist() == ids("[CLS] why does bread")
    assert short["attention_mask"].sum(1).tolist() == [24, 18]
    assert short["input_ids"][1, 17] == long["input_ids"][0, 127] == ids("[SEP]")[0]


def test_a_single_text_of_fixed_length_is_padded_too():
    model = text_model("int64[1,64] input_ids, int64[1,64] attention_mask")
    assert [feeds["attention_mask"].sum() for feeds in first_feeds(model)[:2]] == [48, 64]


def test_a_bare_vocabulary_gives_synthetic_text(tmp_path):
    (tmp_path / "vocab.txt").write_text("[PAD]\n[CLS]\n[SEP]\nwhy\ndoes\nbread\n")
    assert first_feeds(saved(tmp_path, text_model()))[0]["input_ids"][0, :4].tolist() == [
        1,
        3,
        4,
        5,
    ]


def test_without_a_tokenizer_ids_stay_in_the_table_and_reach_its_ends():
    found = np.concatenate(
        [f["input_ids"].ravel() for f in first_feeds(text_model(table=normal(5000, 8)))]
    )
    assert found.min() == 0 and 4996 <= found.max() < 5000 and np.median(found) < 500


@pytest.mark.parametrize("batch", ["b", "1"])
@pytest.mark.parametrize("turned", [False, True])
def test_outlier_tokens_come_first_and_later(batch, turned):
    table = normal(40_000, 8)
    table[:, 0] = 0
    table[[3708, 9], 0] = 2  # large only for their column
    table[[20_000, 10], 1:] = 3.9  # long
    table[[39_000, 11], 5] = 8  # a large element
    body = "T = Transpose(E) y = Gather(T, input_ids)" if turned else "y = Gather(E, input_ids)"
    model = build(
        f"g (int64[{batch},s] input_ids) => (float[b,s,8] y) {{ {body} }}",
        E=table.T.copy() if turned else table,
    )
    rows = [row for feeds in first_feeds(model) for row in feeds["input_ids"].tolist()]
    for found in ({row[0] for row in rows}, {token for row in rows for token in row[1:]}):
        assert {3708, 20_000, 39_000} <= found


def test_ids_allow_for_an_offset_and_for_a_spelled_out_table():
    body = "i = Add(x, k) y = Gather(E, i)"
    shifted = build(
        f"g (int64[1,s] x) => (float[1,s,8] y) {{ {body} }}", k=np.array(7), E=normal(20, 8)
    )
    one_hot = build("g (int64[9,1] x) => (bool[9,20] y) { y = Equal(x, all) }", all=np.arange(20))
    assert max(feeds["x"].max() for feeds in first_feeds(shifted)) == 12
    assert 4 < max(feeds["x"].max() for feeds in first_feeds(one_hot)) < 20


def test_one_sample_is_a_pair_of_texts():
    inputs = "int64[b,s] input_ids, int64[b,s] token_type_ids"
    body = "a = Gather(E, input_ids) b = Gather(T, token_type_ids) y = Add(a, b)"
    model = build(f"g ({inputs}) => (float[b,s,8] y) {{ {body} }}", E=normal(40, 8), T=normal(2, 8))
    assert [feeds["token_type_ids"].mean() for feeds in first_feeds(model)] == [0, 0.5, 0]


def test_a_voice_gets_phonemes_and_its_own_settings(tmp_path, text):
    alone = first_feeds(voice())[0]
    assert alone["input"][0, :6].tolist() == [1, 0, 41, 0, 59, 0]
    assert alone["input_lengths"] == alone["input"].size
    assert alone["scales"] == pytest.approx([0.667, 1, 0.8])
    symbols = {symbol: [n] for n, symbol in enumerate(dict.fromkeys("_^$" + PHONEMES[0]))}
    settings = {"model.onnx": {"phoneme_id_map": symbols, "inference": {"noise_w": 0.25}}}
    [feeds] = first_feeds(path := saved(tmp_path, voice(), **settings), text("ðə"))
    assert feeds["input"].tolist() == [[1, 0, 3, 0, 4, 0, 2]] and feeds["scales"][2] == 0.25
    with pytest.raises(narrowcast.InputError, match="reads phonemes"):
        first_feeds(path, text("the"))


def test_a_style_comes_from_a_voice_file(tmp_path):
    inputs = "int64[1,n] input_ids, float[1,4] style, float[1] speed"
    path = saved(tmp_path, text_model(inputs, normal(178, 8)), "onnx/model.onnx")
    assert first_feeds(path)[0]["style"][0] == pytest.approx([-0.13, 0.13, -0.13, 0.13])
    (tmp_path / "voices").mkdir()
    np.full((510, 4), 0.5, "<f4").tofile(tmp_path / "voices/a.bin")
    feeds = first_feeds(path)[0]
    assert feeds["input_ids"][0, :3].tolist() == [0, 81, 83]
    assert (feeds["style"] == 0.5).all() and feeds["speed"] == 1


@pytest.mark.parametrize(
    ("stored", "content", "message"),
    [
        (None, b"a", r"put its tokenizer\.json in"),
        ("{", b"a", r"tokenizer\.json cannot be read"),
        (tokenizer(), b" \n", "holds no text"),
        (tokenizer(), b"caf\xe9 noir", "not UTF-8"),
    ],
)
def test_what_is_missing_is_named(tmp_path, stored, content, message):
    path = saved(tmp_path, text_model(), **({"tokenizer": stored} if stored else {}))
    (tmp_path / "t.txt").write_bytes(content)
    with pytest.raises(narrowcast.InputError, match=message):
        narrowcast.convert(path, tmp_path / "out.onnx", inputs=tmp_path / "t.txt")
    assert first_feeds(path)
