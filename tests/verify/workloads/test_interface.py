"""Guesses from names and shapes may be wrong, but must give inputs that the model declares."""

import random
import re

import numpy as np
import pytest
import soundfile
from PIL import Image
from support.onnx_models import build, normal
from support.workloads import episodes, saved, tokenizer

import narrowcast
from narrowcast.verify.workloads import recording
from narrowcast.verify.workloads.episodes import CannotRun

NAMES = """x input_ids decoder_input_ids tokens attention_mask encoder_attention_mask pixel_mask
    position_ids offset token_type_ids lengths past_length sr use_cache_branch pixel_values image
    audio mel input_features encoder_hidden_states inputs_embeds style scales timestep sample
    state cache past_key_values_0_key past_key_values_0_encoder_key"""
TYPES = ["float"] * 5 + ["int64"] * 4 + ["bool", "uint8", "int16", "double", "float16", "string"]
DIMS = ["batch", "batch", "seq", "past_len", "channels", "?", "?", 0, 1, 1, 1, 2, 3, 8, 80, 257]
SETTINGS = {"sampling_rate": 8000, "hop_length": 64, "feature_extractor_type": "Whisper"}


def random_model(seed):
    pick = random.Random(seed)
    inputs, outputs, body = [], [], ""
    for name in pick.sample(NAMES.split(), pick.randint(1, 4)):
        dims = [pick.choice(DIMS) for _ in range(pick.choice([0, 1, 1, 2, 2, 2, 3, 3, 4, 5]))]
        dims = [
            2 if dim in (80, 257) and {80, 257} & {*dims[:i]} else dim for i, dim in enumerate(dims)
        ]
        declared = pick.choice(TYPES) + (f"[{','.join(map(str, dims))}]" if dims else "")
        inputs.append(f"{declared} {name}")
        made = (
            f"new_{name}"
            if "state" in name or "cache" in name or "key" in name
            else f"y{len(body)}"
        )
        outputs.append(f"{declared} {made}")
        body += f"{made} = Identity({name}) "
    outputs.append("float[1,1,40] logits")
    return build(
        f"g ({', '.join(inputs)}) => ({', '.join(outputs)}) {{ {body} logits = Relu(L) }}",
        L=normal(1, 1, 40),
    )


@pytest.mark.parametrize("seed", [*range(30), 61, 77, 198, 496, 797])
def test_any_interface_gets_inputs_of_its_shapes_and_types(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(recording, "BUDGET", 2e8)
    beside = {"tokenizer": tokenizer(), "preprocessor_config": SETTINGS | {"do_resize": False}}
    path = saved(tmp_path, random_model(seed), **(beside if seed % 2 else {}))
    try:
        assert episodes(path)
    except CannotRun as error:
        assert "too large" in str(error)
    (tmp_path / "a.txt").write_text("why does bread\nrise")
    soundfile.write(tmp_path / "a.wav", normal(900, scale=0.1), 8000)
    Image.fromarray(np.zeros((9, 7, 3), np.uint8)).save(tmp_path / "a.png")
    for sample in sorted(tmp_path.glob("a.*")):
        try:
            assert episodes(path, sample, origin="given")
        except narrowcast.InputError as error:  # the model has no input for it, or no settings
            assert re.match(
                rf".*{sample.name}: .*(known to take|size 0|tokenizer|prepared)", str(error)
            )
