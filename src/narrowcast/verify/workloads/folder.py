"""What lies beside a model: settings, a tokenizer, and the other models of its export."""

import json
import re
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from narrowcast.errors import InputError
from narrowcast.storage.names import variant_of, without_variant
from narrowcast.storage.sources import note

PREPROCESSOR = "preprocessor_config.json"
# The first file that has a setting decides. `{}` is the model's own file name, as Piper has it.
SETTINGS = ["{}.json", PREPROCESSOR, "processor_config.json", "generation_config.json"]
SETTINGS += ["genai_config.json", "config.json", "tokenizer_config.json"]
# Settings are also looked up in these groups.
GROUPS = ("model", "decoder", "text_config", "audio", "inference")
PROCESSORS = ("image_processor", "feature_extractor", "audio_processor")
TYPES = ("image_processor_type", "feature_extractor_type", "model_type")
LARGEST_FILE = 1 << 27  # bytes


def read_text(path: Path) -> str:
    """UTF-8, or the UTF-16 that some Windows programs save."""
    if path.stat().st_size > LARGEST_FILE:
        raise InputError(
            f"{path}: past the limit of {LARGEST_FILE >> 20} MiB for a text file; give a part of it"
        )
    note([path])
    data = path.read_bytes()
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeError as error:
        raise InputError(f"{path}: not UTF-8 text (at byte {error.args[2]}); save it so") from None


class ModelFolder:
    """A damaged file counts as absent, since synthetic inputs can do without it."""

    def __init__(self, model: Path | None, metadata: Mapping[str, str]) -> None:
        self.model, self.metadata = model and model.absolute(), metadata
        self.damaged: list[Path] = []

    def file(self, pattern: str) -> Path | None:
        """The nearest file of that name."""
        if not self.model:
            return None
        home = self.model.parent
        # transformers.js keeps models in onnx/, and diffusers has text_encoder_2/ and tokenizer_2/.
        folders = home, home.parent / home.name.replace("text_encoder", "tokenizer"), home.parent
        found = [path for folder in folders for path in sorted(folder.glob(pattern))]
        found = [home / pattern.format(self.model.name)] if "{}" in pattern else found
        return next(filter(Path.is_file, found), None)

    def text(self, pattern: str) -> str:
        if path := self.file(pattern):
            try:
                return read_text(path)
            except OSError, InputError:
                self.damaged.append(path)
        return ""

    def table(self, pattern: str) -> dict[str, Any]:
        try:
            content = json.loads(self.text(pattern) or "{}")
        except ValueError, RecursionError:
            content = None
        if not isinstance(content, dict) and (path := self.file(pattern)):
            self.damaged.append(path)
        return content if isinstance(content, dict) else {}

    @cached_property
    def preprocessor(self) -> dict[str, Any]:
        """How transformers prepares this model's sound or pictures."""
        whole = self.table("processor_config.json")
        parts = (part for key in PROCESSORS if isinstance(part := whole.get(key), dict))
        return self.table(PREPROCESSOR) or next(parts, {})

    def setting(self, *keys: str) -> Any:
        return next(self._values(keys), None)

    def number(self, *keys: str, most: float = 1 << 24) -> int | None:
        """The first of the settings that is a whole number in range. Metadata spells them out."""
        spelled = (re.fullmatch(r"(\d{1,9})(\.0)?", str(value)) for value in self._values(keys))
        return next((int(match[1]) for match in spelled if match and int(match[1]) <= most), None)

    def file_of(self, *keys: str) -> str:
        """The name of the file that has one of the settings. Empty if none has."""
        return next((name for key in keys for name, table in self._tables if key in table), "")

    @property
    def types(self) -> list[str]:
        """What the settings call the processor, the model and its parts."""
        return list(map(str, self._values(TYPES)))

    def sibling(self, own: str, other: str, but: str = "/") -> Path | None:
        """The model whose name has `other` where this one's has `own`, or else has it anywhere.

        Names with `but` in them are passed over.
        """
        if not self.model:
            return None
        suffix, name = self.model.suffix, self.model.name
        beside = self.model.parent.glob(f"*{suffix}")
        found = [path for path in beside if other in path.stem and but not in path.stem]
        if other == "encoder" and not found:  # diffusers has a folder for each model
            found = list(self.model.parent.parent.glob(f"text_encoder/*{suffix}"))
        twin = re.sub(own, other, without_variant(name))

        def distance(path: Path) -> tuple[bool, bool, int, str]:
            return path.name != twin, bool(variant_of(path.name)), len(path.name), path.name

        others = (path for path in found if path != self.model and path.is_file())
        return min(others, key=distance, default=None)

    def lacking(self, name: str) -> str:
        """Says which file is needed, for a message."""
        if self.damaged:
            return f"{self.damaged[0]} cannot be read; download it again"
        if self.model is None:
            return f"a model in memory has no {name}; pass the path of a file that lies beside one"
        return f"put its {name} in {self.model.parent}"

    def _values(self, keys: tuple[str, ...]) -> Iterator[Any]:
        return (t[key] for key in keys for _, t in self._tables if t.get(key) is not None)

    @cached_property
    def _tables(self) -> list[tuple[str, Mapping[str, Any]]]:
        """Each with the name of its file."""
        tables = [("the model's metadata", self.metadata), (PREPROCESSOR, self.preprocessor)]
        for pattern in SETTINGS:
            level, name = [self.table(pattern)], pattern.format(self.model and self.model.name)
            for _ in range(3):
                tables += [(name, table) for table in level]
                level = [t[key] for t in level for key in GROUPS if isinstance(t.get(key), dict)]
        return tables
