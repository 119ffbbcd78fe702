"""What is known of model families, and cannot be read from a graph or its settings."""

import math
import re
from collections.abc import Collection, Mapping
from typing import Any, Literal

from msgspec import Struct

from narrowcast.verify.workloads.specs import InputKind

type MelBands = Literal["whisper", "kaldi", "kaldi-standardized", "ast"]


class Profile(Struct, frozen=True):
    name: str = ""
    # A model is of the family if its settings name such a type of model or processor, or else if
    # it has all of these inputs and a table of tokens with one of these numbers of rows.
    types: str = ""
    inputs: tuple[str, ...] = ()
    vocabularies: tuple[int, ...] = ()
    # What its inputs are.
    kinds: Mapping[str, InputKind] = {}
    vectors: Mapping[str, Mapping[str, float]] = {}  # inputs that hold settings, with defaults
    starts: Mapping[int, list[int]] = {}  # the decoder's first tokens, by vocabulary
    phonemes: Mapping[str, int] = {}  # ids of those in the built-in sentences
    mel: MelBands | None = None
    chunk: int = 512  # samples of a stream at 16 kHz
    overlap: int = 0  # of those, with the chunk before
    pictures: Mapping[str, Any] = {}  # what its image processor does unless told otherwise
    reads_print: bool = False


def _phonemes(ids: str) -> dict[str, int]:
    symbols = " ,.?abdefhiklmnpstuwzæðŋɐɒɔəɛɪɹʃʊʌʒˈˌːv"  # noqa: RUF001
    return dict(zip(symbols, map(int, ids.split()), strict=True))


PIPER_IDS = """3 8 10 13 14 15 17 18 19 20 21 23 24 25 26 28 31 32 33 35 38 39 41 44 50 52 54 59
    61 74 88 96 100 102 108 120 121 122 34"""
KOKORO_IDS = """16 3 4 6 43 44 46 47 48 50 51 53 54 55 56 58 61 62 63 65 68 72 81 112 70 71 76 83
    86 102 123 131 135 138 147 156 157 158 64"""
WHISPER_STARTS = {  # English, transcribe, no timestamps
    51864: [50257, 50362],
    51865: [50258, 50259, 50359, 50363],
    51866: [50258, 50259, 50360, 50364],
}
# Image processors go by their settings and by their code. These stand for the code.
BY_EDGE = {"default_to_square": False}  # a bare number as `size` is the shortest edge
BATCH_PADDED = BY_EDGE | {"padding": "constant"}  # `do_pad` only evens out a batch
ROUNDED_UP = BATCH_PADDED | {"size_rounding": math.ceil}  # to a multiple of `size_divisor`

PROFILES = (
    Profile("Whisper", "whisper", (), tuple(WHISPER_STARTS), starts=WHISPER_STARTS, mel="whisper"),
    Profile("Speech2Text", "speech_?(2|to)_?text", mel="kaldi-standardized"),
    Profile("AST", "^AST", mel="ast"),
    Profile("sherpa-onnx", "zipformer|conformer|lstm|wenet", ("x", "x_lens"), mel="kaldi"),
    Profile("Silero VAD", inputs=("sr", "state"), chunk=576, overlap=64),
    Profile(
        "Piper",
        inputs=("input_lengths", "scales"),
        vectors={"scales": {"noise_scale": 0.667, "length_scale": 1, "noise_w": 0.8}},
        phonemes=_phonemes(PIPER_IDS) | {"_": 0, "^": 1, "$": 2},
    ),
    Profile(
        "Kokoro",
        "style_text_to_speech",
        ("speed",),
        (178,),
        kinds={"style": InputKind.STYLE, "ref_s": InputKind.STYLE},
        phonemes=_phonemes(KOKORO_IDS) | {"$": 0},
    ),
    Profile("TrOCR", "trocr", reads_print=True),
    Profile("CLIP", "clip|^bit|mobilenet|videomae", pictures=BY_EDGE),
    Profile("ConvNeXt", "convnext", pictures=BY_EDGE | {"crop_pct": 0.875, "uncropped_from": 384}),
    Profile("LeViT", "^levit", pictures=BY_EDGE | {"crop_pct": 0.875}),
    Profile("PoolFormer", "poolformer", pictures=BY_EDGE | {"crop_pct": 0.9}),
    Profile(
        "MobileViT",
        "mobilevit",
        pictures=BY_EDGE | {"do_flip_channel_order": True, "do_normalize": False},
    ),
    Profile("DETR", "detr|grounding.?dino|table.?transformer", pictures=BATCH_PADDED),
    Profile("YOLOS", "yolos", pictures=BATCH_PADDED | {"size_divisor": 16}),
    Profile("MaskFormer", "mask2?former|oneformer|textnet", pictures=ROUNDED_UP),
    Profile(
        "LayoutLMv2", "layoutlmv2", pictures={"do_rescale": False, "do_flip_channel_order": True}
    ),
    Profile("Perceiver", "perceiver", pictures={"do_crop_before_resizing": True}),  # so refused
    Profile("Swin2SR", "swin2sr", pictures={"padding": "symmetric"}),
)


def profile_of(types: list[str], inputs: Collection[str], rows: Collection[int | None]) -> Profile:
    """`types` come from the settings, the most telling first."""
    by_type = (p for name in types for p in PROFILES if p.types and re.search(p.types, name, re.I))
    by_graph = (
        p
        for p in PROFILES
        if (p.inputs or p.vocabularies) and set(p.inputs) <= set(inputs)
        if not p.vocabularies or set(p.vocabularies) & set(rows)
    )
    return next(by_type, None) or next(by_graph, Profile())
