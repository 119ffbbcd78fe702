"""Keeping a folder in step when the types of its models' inputs and outputs change."""

import json
import re
from collections.abc import Iterator
from itertools import permutations
from pathlib import Path, PurePosixPath
from typing import Any

from narrowcast.errors import InputError
from narrowcast.formats.onnx.folder import VARIANT, Part
from narrowcast.ir.feedback import stem

type Change = tuple[Part, Part]  # a model before and after

CACHE = re.compile(r"^(past|present)")
# optimum's and diffusers' encoders give their result under another name than it is taken.
SYNONYMS = {"encoder_hidden_states": "last_hidden_state"}
JS_SETTINGS, JS_CACHE = "transformers.js_config", "kv_cache_dtype"
# transformers.js's `dtype`, by the end of a file's name.
JS_DTYPES = {"": "fp32", "_quantized": "q8"} | {
    f"_{name}": name for name in ("fp16", "int8", "uint8", "q4", "q4f16", "bnb4")
}


def refuse_mismatch(folder: Path, changes: list[Change]) -> None:
    """What one model hands to another must still have the type that the other takes."""
    for (giver, new_giver), (taker, new_taker) in permutations(changes, 2):
        if VARIANT.findall(str(giver.name)) != VARIANT.findall(str(taker.name)):
            continue
        given = {_key(name): name for name in giver.outputs}
        for name, before in taker.inputs.items():
            output = given.get(_key(SYNONYMS.get(name, name)))
            if output is None or giver.outputs[output] != before or name not in new_taker.inputs:
                continue
            if (gives := new_giver.outputs[output]) != (takes := new_taker.inputs[name]):
                raise InputError(
                    f"{folder}: {giver.name} would give {output!r} as {gives}, and {taker.name} "
                    f"take it as {takes}; leave out --io"
                )


def _key(name: str) -> object:
    return stem(name) if CACHE.match(name) else name


def update_configs(output: Path, changes: list[Change]) -> Iterator[str]:
    """State the cache's new type for transformers.js, and yield a note for each config.

    optimum, onnxruntime-genai and sherpa-onnx need nothing: they have no setting for it.
    """
    wanted: dict[Path, dict[str, str]] = {}
    for before, after in changes:
        old, new = (
            {kind for name, kind in part.inputs.items() if name.startswith("past_key_values")}
            for part in (before, after)
        )
        if len(new) == 1 and new != old and (config := _config_of(output, before.name)):
            suffix = max((s for s in JS_DTYPES if before.name.stem.endswith(s)), key=len)
            wanted.setdefault(config, {})[JS_DTYPES[suffix]] = new.pop()
    for config, types in wanted.items():
        document = _read(config)
        settings = document.setdefault(JS_SETTINGS, {})
        for scope in (settings, *settings.get("device_config", {}).values()):
            if scope is settings or JS_CACHE in scope:
                stated = scope.get(JS_CACHE) or {}
                if isinstance(stated, str):  # one type for all variants
                    stated = dict.fromkeys(JS_DTYPES.values(), stated)
                scope[JS_CACHE] = stated | types
        mode = config.stat().st_mode
        config.unlink()  # the copy may be read-only
        config.write_text(json.dumps(document, indent=2) + "\n", "ascii")
        config.chmod(mode)
        yield f"{config.relative_to(output)} now gives transformers.js the cache's new type."


def _config_of(output: Path, model: PurePosixPath) -> Path | None:
    """transformers.js keeps its models in `onnx/`, below the config."""
    for home in model.parents:
        if (path := output / home / "config.json").is_file():
            return path if model.parent.name == "onnx" or JS_SETTINGS in _read(path) else None
    return None


def _read(path: Path) -> dict[str, Any]:
    try:
        document: dict[str, Any] = json.loads(path.read_bytes())
        settings = document.get(JS_SETTINGS, {})
        for scope in (settings, *settings.get("device_config", {}).values()):
            if not isinstance(scope.get(JS_CACHE), str | dict | None):
                raise ValueError(f"{JS_CACHE} is malformed")
    except (ValueError, AttributeError, RecursionError) as error:
        raise InputError(
            f"{path.name}: cannot state the cache's new type ({error}); mend it, or leave out --io"
        ) from error
    return document
