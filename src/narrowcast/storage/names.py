"""What a file's name says about it: whether it holds weights, and of which model and variant."""

import re
from pathlib import PurePosixPath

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
    r"(?:^|[._-])(b?fp?(?:16|32|64)|b?float(?:16|32)|(?:(?:fp|float)8_?)?e\dm\d[a-z]*|fp8"
    r"|[qu]{0,2}int[48]|q[1-8](?:f16)?|bnb4|quant(?:ized)?)(?![a-z0-9])",
    re.IGNORECASE,
)
SHARD_NUMBER = re.compile(r"-(\d+)-of-(\d+)")


def is_weights(name: str) -> bool:
    """Whether a file's name is that of a model's weights, in any format."""
    return bool(WEIGHTS.search(name)) and not NO_WEIGHTS.search(name)


def variant_of(name: str) -> str:
    """The label of a variant, such as `fp16`, in a file's or a folder's name. Empty if none."""
    return next(reversed(VARIANT.findall(name)), "").lower()


def without_variant(name: str) -> str:
    """The name that the plain model would have: `model.onnx` for `model_q4.onnx`."""
    return VARIANT.sub("", name)
