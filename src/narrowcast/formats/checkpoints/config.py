"""A checkpoint's `config.json`, whose type is the one that transformers computes in."""

import json
from pathlib import Path
from typing import Any

from narrowcast.errors import InputError
from narrowcast.numeric.formats import BY_NAME, Format
from narrowcast.storage.paths import refuse_pointer

CONFIG = "config.json"
TYPE_KEYS = ("dtype", "torch_dtype")
NOT_THE_WEIGHTS = ("quant", "transformers.js")  # sections whose types describe something else
MAX_BYTES = 100_000_000
MAX_NESTING = 64

type Config = dict[str, Any]


def read_json(path: Path) -> dict[str, Any]:
    refuse_pointer(path)
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path}: past the limit of {MAX_BYTES:,} bytes; download it again")
    try:
        document = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not valid JSON ({error}); repair or download it again") from None
    if not isinstance(document, dict):
        raise InputError(f"{path}: not a JSON object; repair or download it again")
    level: list[Any] = [document]
    for _ in range(MAX_NESTING):
        inner = (outer.values() if isinstance(outer, dict) else outer for outer in level)
        level = [value for values in inner for value in values if isinstance(value, dict | list)]
    if level:
        raise InputError(f"{path}: nests over {MAX_NESTING} levels deep; download it again")
    return document


def write_json(path: Path, document: dict[str, Any]) -> None:
    path.write_bytes(json.dumps(document, indent=2).encode() + b"\n")


def stated_type(config: Config) -> Format | None:
    return next(filter(None, (_float_type(config.get(key)) for key in TYPE_KEYS)), None)


def with_type(config: Config, format: Format) -> Config:
    """The configuration with this type, also in each of its parts that states one."""
    # Only transformers takes a new key. diffusers warns of it, and sentence-transformers fails.
    is_transformers = config.keys() & {"model_type", "transformers_version", *TYPE_KEYS}
    if stated_type(config) or not is_transformers:
        return _retyped(config, format)
    keys = [key for key in TYPE_KEYS if key in config] or ["dtype"]
    return _retyped(config, format) | dict.fromkeys(keys, format.name)


def _retyped(config: Config, format: Format) -> Config:
    changed = dict(config)
    for key, value in config.items():
        if key in TYPE_KEYS and _float_type(value):
            changed[key] = format.name
        elif isinstance(value, dict) and not any(word in key for word in NOT_THE_WEIGHTS):
            changed[key] = _retyped(value, format)
    return changed


def _float_type(value: object) -> Format | None:
    format = BY_NAME.get(value.removeprefix("torch.")) if isinstance(value, str) else None
    return format if format and format.is_float else None
