"""What the loaders of a folder's ONNX models look for: names of variants, and settings."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from narrowcast.errors import InputError
from narrowcast.formats.onnx.files import writer
from narrowcast.formats.onnx.files.reader import read
from narrowcast.formats.onnx.folder import Part
from narrowcast.options import Io, Options
from narrowcast.storage.names import Name, listing, variant_of, without_variant

# transformers.js's `dtype`, by the label at the end of a file's name
JS_DTYPES = {"": "fp32", "quantized": "q8"} | {
    label: label for label in ("fp16", "int8", "uint8", "q4", "q4f16", "bnb4")
}
# The label of a result, where its source's own label still counts: by that and the target's
COMBINED_LABELS = {("q4", "fp16"): "q4f16"}
CONFIG, JS_SETTINGS = "config.json", "transformers.js_config"
JS_CACHE, JS_DATA = "kv_cache_dtype", "use_external_data_format"


class Loader(NamedTuple):
    marker: str  # a glob for the file beside a model that shows whose it is
    separator: str  # before a variant's label
    advice: str  # on loading a variant


# The first whose marker is there decides. transformers.js and optimum name variants as the last.
LOADERS = (
    Loader("genai_config.json", "_", "For onnxruntime-genai, put {} in genai_config.json."),
    Loader("*tokens.txt", ".", "Give sherpa-onnx {}."),
    Loader("*", "_", "The results are {}."),
)


def variant_name(folder: Path, model: Name, label: str) -> Name:
    """Where the model's loader looks for its variant with this label."""
    label = COMBINED_LABELS.get((variant_of(model.name), label), label)
    separator = _loader_of(folder, model).separator
    return model.with_stem(f"{without_variant(model.stem)}{separator}{label}")


def write_variants(folder: Path, model: Name, names: Sequence[Name], *, move: bool) -> None:
    """Write a model again under other names, which its external data needs too."""
    if not names:
        return
    source = read(folder / model)
    for name in names:
        places = {file: _data_name(name, number) for number, file in enumerate(source.files[1:])}
        writer.write(source, folder / name, [], Options(data_files=places))
    for file in source.files if move else ():
        file.unlink()


def how_to_load(
    folder: Path, written: Mapping[Name, Name], unchanged: Sequence[Name], io: Io
) -> str:
    """`written` gives each converted model's name in the result."""
    first, is_variant = next(iter(written)), any(old != new for old, new in written.items())
    options = _js_options(folder, [*written.values(), *unchanged])
    if options and io != "keep":
        options += " (on Node.js, version 3 fails on 16-bit inputs, so use 4)"
    if is_variant and options:
        return f"In transformers.js, load the result with {options}."
    if is_variant:
        return _loader_of(folder, first).advice.format(listing(written.values()))
    return "The files keep their names, so a loader needs only the new path." + (
        options and f" transformers.js finds them with {options}; --variant names them by type."
    )


def update_js_configs(folder: Path, results: Sequence[Part]) -> Iterator[str]:
    """State the type of each result's cache and its data files. Yields a note for each change.

    optimum, onnxruntime-genai and sherpa-onnx need nothing: they have no such settings.
    """
    for path in dict.fromkeys(filter(None, (_js_config(folder, part.name) for part in results))):
        own = [part for part in results if _js_config(folder, part.name) == path]
        models = [name.name for name in (folder / own[0].name).parent.glob("*.onnx")]
        try:
            document = json.loads(path.read_bytes())
            if not (changed := _update(document, own, sorted(models))):
                continue
        except (ValueError, AttributeError, TypeError, RecursionError) as error:
            raise InputError(
                f"{path.relative_to(folder)}: cannot be kept true for transformers.js ({error}); "
                "repair or download it again"
            ) from error
        mode = path.stat().st_mode
        path.unlink()  # the copy may be read-only
        path.write_text(json.dumps(document, indent=2) + "\n", "ascii")
        path.chmod(mode)
        yield f"{path.relative_to(folder)} has a new {' and '.join(changed)} for transformers.js."


def _update(document: dict[str, Any], results: Sequence[Part], models: list[str]) -> list[str]:
    """Change the settings that would be wrong for a result, and give their names."""
    caches, chunks = {}, {}
    for part in results:
        types = {kind for name, kind in part.inputs.items() if name.startswith("past_key_values")}
        if len(types) == 1 and (dtype := _js_dtype(part.name)):
            caches[dtype] = types.pop()
        data = {file.name for file in part.files[1:]}
        if data == {_data_name(part.name, number) for number in range(len(data))}:
            chunks[part.name.name] = len(data)
    settings, changed = document.setdefault(JS_SETTINGS, {}), set()
    for key, wanted, default, all_keys in (
        (JS_CACHE, caches, "float32", JS_DTYPES.values()),
        (JS_DATA, chunks, 0, models),
    ):
        overrides = (scope for scope in settings.get("device_config", {}).values() if key in scope)
        for scope in (settings, *overrides):
            stated = scope.get(key) or {}
            if not isinstance(stated, dict):  # one value for all
                stated = dict.fromkeys(all_keys, stated)
            # A key without a label or a suffix stands for all variants of a model.
            if wrong := {
                name: value
                for name, value in wanted.items()
                if value != stated.get(name, stated.get(without_variant(Name(name).stem), default))
            }:
                scope[key] = stated | wrong
                changed.add(key)
    return sorted(changed)


def _js_options(folder: Path, models: Sequence[Name]) -> str:
    """What makes transformers.js open these files. Empty if it is not their loader."""
    home, config = models[0].parent, _js_config(folder, models[0])
    if config != folder / CONFIG or b'"model_type"' not in (folder / CONFIG).read_bytes():
        return ""
    dtypes = {without_variant(name.stem): _js_dtype(name) for name in models if name.parent == home}
    if None in (kinds := set(dtypes.values())):
        return ""
    subfolder = "" if home.name else ', subfolder: ""'
    return f"{{dtype: {json.dumps(dtypes if len(kinds) > 1 else kinds.pop())}{subfolder}}}"


def _data_name(model: Name, number: int) -> str:
    """transformers.js fetches external data by these names. Others read them in the model."""
    return f"{model.name}_data{f'_{number}' if number else ''}"


def _js_dtype(model: Name) -> str | None:
    label = variant_of(model.stem)
    return JS_DTYPES.get(label) if not label or model.stem.endswith(f"_{label}") else None


def _js_config(folder: Path, model: Name) -> Path | None:
    """transformers.js keeps models in `onnx/`, below the config, and optimum beside it."""
    home = model.parent.parent if model.parent.name == "onnx" else model.parent
    path = folder / home / CONFIG
    return path if path.is_file() and _loader_of(folder, model) is LOADERS[-1] else None


def _loader_of(folder: Path, model: Name) -> Loader:
    return next(loader for loader in LOADERS if any((folder / model).parent.glob(loader.marker)))
