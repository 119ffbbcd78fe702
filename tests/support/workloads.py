"""Small exports as their tools lay them out, and the episodes that are recorded for them."""

import json
from contextlib import closing

import numpy as np
import onnx
from support.onnx_models import build, normal

from narrowcast.formats.onnx.runner.runner import open_runner
from narrowcast.options import Checks
from narrowcast.storage.progress import silent
from narrowcast.verify.workloads.recording import Recorder

WORDS = "[UNK] [CLS] [SEP] <|im_start|> <|im_end|> user assistant why does bread rise the a b c"
VOCABULARY = {word: number for number, word in enumerate(WORDS.split())}
ROWS = 40


def episodes(model, *samples, origin=None, **words):
    with closing(open_runner(model)) as runner:
        found = Recorder(runner, Checks(inputs=samples, **words), silent).episodes(
            beyond=origin != "given"
        )
    return [episode.steps for episode in found if origin in (None, episode.origin)]


def first_feeds(model, *samples, **words):
    """Of each episode of the samples or, without any, of each synthetic one."""
    found = episodes(model, *samples, origin="given" if samples else "synthetic", **words)
    return [steps[0].feeds for steps in found]


def passing(inputs, **arrays):
    """A model that takes the inputs, and gives the first back."""
    declared, name = inputs.split(", ")[0].rsplit(" ", 1)
    return build(f"g ({inputs}) => ({declared} y) {{ y = Identity({name}) }}", **arrays)


def saved(folder, model, name="model.onnx", **settings):
    """Each setting is a JSON file beside the model."""
    (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path)
    for stem, content in settings.items():
        (folder / f"{stem}.json").write_text(json.dumps(content))
    return path


def tokenizer(framed=True):
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    specials = [word for word in VOCABULARY if word[0] in "[<"]
    frame = {"type": "BertProcessing", "cls": ["[CLS]", 1], "sep": ["[SEP]", 2]}
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": VOCABULARY[w], "content": w, "special": True, **flags} for w in specials
        ],
        "normalizer": {"type": "Lowercase"},
        "pre_tokenizer": {"type": "Whitespace"},
        "post_processor": frame if framed else None,
        "model": {"type": "WordLevel", "vocab": VOCABULARY, "unk_token": "[UNK]"},
    }


def ids(text):
    return [VOCABULARY[word] for word in text.split()]


def text_model(inputs="int64[b,s] input_ids, int64[b,s] attention_mask", table=None):
    body = "y = Gather(E, input_ids)"
    return build(
        f"g ({inputs}) => (float[b,s,8] y) {{ {body} }}",
        E=normal(ROWS, 8) if table is None else table,
    )


TABLES = {"E": normal(ROWS, 8), "H": normal(8, ROWS, seed=2), "one": np.array([1])}
PAST = "float[batch,1,past_length,8] past_key_values_0_key"
PRESENT = "float[batch,1,total,8] present_0_key"
LOGITS = f"float[batch,length,{ROWS}] logits"
# The scores depend on every token so far, by the mean of the cache.
ATTEND = """e = Gather(E, input_ids) k = Unsqueeze(e, one) {present} = {joined}
    mean = ReduceMean <axes = [2], keepdims = 0> ({present})
    mixed = Add(e, mean) {logits} = MatMul(mixed, H)"""


def attend(past=True, present="present_0_key", logits="logits"):
    joined = "Concat <axis = 2> (past_key_values_0_key, k)" if past else "Identity(k)"
    return ATTEND.format(present=present, joined=joined, logits=logits)


def decoder(extra="int64[batch,total] attention_mask, int64[batch,length] position_ids", past=PAST):
    inputs = ", ".join(filter(None, ("int64[batch,length] input_ids", extra, past)))
    return build(f"g ({inputs}) => ({LOGITS}, {PRESENT}) {{ {attend(bool(past))} }}", **TABLES)
