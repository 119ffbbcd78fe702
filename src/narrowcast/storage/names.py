"""What a file's name says about it: whether it holds weights, and of which model and variant."""

import re
from collections.abc import Collection, Iterable
from pathlib import PurePath, PurePosixPath

Name = PurePosixPath  # of a file in a folder or a repository

WEIGHTS = re.compile(
    r"\.(safetensors|bin|pt|pth|ckpt|pkl|h5|keras|msgpack|ot|onnx|onnx[_.]data(_\d+)?|ort|gguf|ggml"
    r"|tflite|pb|mlmodel|nemo|pdparams|pdiparams|engine|npy|npz|data-\d+-of-\d+)$",
    re.IGNORECASE,
)
# A trainer's state and a tokenizer's tables have the same suffixes.
NO_WEIGHTS = re.compile(r"training_args|rng_state|^(optimizer|scheduler\.|scaler\.|tokenizer)")
# The type or quantization that sets a variant apart, as in `model_q4f16.onnx`, `encoder.int8.onnx`,
# `model.fp16.safetensors` or the folder `cpu-int4-rtn`.
VARIANT = re.compile(
    r"(?:^|[._/-])(b?fp?(?:16|32|64)|b?float(?:16|32)|(?:(?:fp|float)8_?)?e\dm\d[a-z]*|fp8"
    r"|(?:[qu]{0,2}int[48]|q[1-8])(?:f16)?|bnb4|quant(?:ized)?|non_ema)(?![a-z0-9])",
    re.IGNORECASE,
)
SHARD_NUMBER = re.compile(r"-(\d+)-of-(\d+)")
# The list of a model's shards: its format, and perhaps its variant
INDEX = re.compile(r"(\.safetensors|\.bin|\.h5|\.msgpack)\.index(\.\w+)?\.json$", re.IGNORECASE)
# What each library calls the weights that it loads by default. Mistral's are `consolidated`.
DEFAULT_MODEL = re.compile(
    r"((diffusion_)?pytorch_|tf_|flax_|rust_|openvino_)?model|consolidated(\.\d+)?"
)
# The formats that can be converted, the best first. Any other `.bin` may be an ONNX model's data.
SAFETENSORS, PYTORCH, ONNX, OTHER = range(4)
FORMATS = {
    SAFETENSORS: re.compile(r"\.safetensors$"),
    PYTORCH: re.compile(r"\.(pt|pth|ckpt)$|(pytorch|adapter)_model.*\.bin$"),
    ONNX: re.compile(r"\.(onnx|bin$|pb$)"),
}
# Where repositories keep their checkpoint once more, for other tools
EXPORT_FOLDERS = frozenset({"onnx", "openvino", "coreml", "metal", "original"})


def is_weights(name: str) -> bool:
    """Whether a file's name is that of a model's weights, in any format."""
    return bool(WEIGHTS.search(name)) and not NO_WEIGHTS.search(name)


def variant_of(name: str) -> str:
    """The label of a variant, such as `fp16`, in a file's or a folder's name. Empty if none."""
    return next(reversed(VARIANT.findall(name)), "").lower()


def without_variant(name: str) -> str:
    """The name that the plain model would have: `model.onnx` for `model_q4.onnx`."""
    return VARIANT.sub("", name)


def unsharded(name: str) -> str:
    """The name that a shard or an index would have if its model were one file."""
    return INDEX.sub(r"\2\1", SHARD_NUMBER.sub("", name))


def plain_name(name: Name) -> Name:
    """What the files of a model in one format have in common: no variant, and no shard."""
    return name.parent / without_variant(unsharded(name.name))


def format_rank(name: Name) -> int:
    """The format of a file of weights or of an index, as a key of `FORMATS` or else `OTHER`."""
    whole = unsharded(name.name).lower()
    return next((rank for rank, pattern in FORMATS.items() if pattern.search(whole)), OTHER)


def model_of(name: Name) -> Name:
    """What the names of all of a model's files come to, whatever their format, variant or shard."""
    stem = WEIGHTS.sub("", unsharded(name.name))
    stem = VARIANT.split(stem)[0] or without_variant(stem)  # words may follow: `_qint8_avx512`
    return name.parent / ("model" if DEFAULT_MODEL.fullmatch(stem) else stem)


def copies(names: Collection[Name]) -> set[Name]:
    """The files that hold a model again: in a worse format, as a variant, or for another tool."""
    ranks = {
        name: (format_rank(name), bool(variant_of(name.name)), name.name.startswith("consolidated"))
        for name in names
        if is_weights(name.name) or INDEX.search(name.name)
    }
    best: dict[Name, tuple[int, bool, bool]] = {}
    for name in sorted(filter(lambda name: is_weights(name.name), ranks), key=ranks.__getitem__):
        best.setdefault(model_of(name), ranks[name])
    found = {name for name, rank in ranks.items() if rank > best.get(model_of(name), rank)}
    # Beside the folders of a diffusers pipeline lie all of its models once more, as single files.
    pipelines = {name.parent for name in names if name.name == "model_index.json"}
    found |= {name for name in ranks if name.parent in pipelines}
    exported = {name for name in names if EXPORT_FOLDERS.intersection(name.parent.parts)}
    if any(ranks[name][0] <= PYTORCH for name in ranks.keys() - found - exported):
        found |= exported
    return found


def listing(names: Iterable[PurePath], most: int = 8) -> str:
    """The first few, for a sentence."""
    ordered = sorted(map(str, names))
    return ", ".join(ordered[:most]) + f" and {len(ordered) - most:,} more" * (len(ordered) > most)
