"""What pnnx and ncnn share: a `.param` text of one line per operator, with a `.bin` beside it."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from narrowcast.errors import InputError, MissingFileError, UsageError
from narrowcast.storage.paths import exists, refuse_pointer
from narrowcast.storage.tensor import Tensor

MAGIC = "7767517"
MAX_PARAM_BYTES = 32 << 20
ENCODING_ERRORS = "surrogateescape"  # both programs treat names as bytes, so any bytes must survive
WORD = re.compile(r'(?:[^\s"=]*="[^"\n]*")(?!\S)|\S+', re.ASCII)  # key="two words" is one word
COUNT = re.compile(r"\+?\d{1,9}", re.ASCII)


class Pair(NamedTuple):
    param: Path
    bin: Path

    @property
    def size(self) -> int:
        return sum(path.stat().st_size for path in self)


class Line(NamedTuple):
    """One operator or layer."""

    number: int  # in the file, from 1
    type: str
    name: str
    inputs: list[str]
    outputs: list[str]
    items: list[str]  # each `key=value`

    @property
    def values(self) -> dict[str, str]:
        return dict(item.partition("=")[::2] for item in self.items)

    def __str__(self) -> str:
        counts = f"{len(self.inputs)} {len(self.outputs)}"
        head = f"{self.type:<24} {self.name:<24} {counts}"
        return " ".join((head, *self.inputs, *self.outputs, *self.items))


def pair_of(path: Path) -> Pair:
    """Both files, from the name of either."""
    suffix = path.suffix
    if suffix.lower() not in (".param", ".bin"):
        raise UsageError(f"{path}: the model is a pair of files; end the name in .param or .bin")
    other = ".bin" if suffix.lower() == ".param" else ".param"
    partner = path.with_suffix(other.upper() if suffix.isupper() else other)
    return Pair(path, partner) if other == ".bin" else Pair(partner, path)


def existing_pair(path: Path) -> Pair:
    pair = pair_of(path)
    for file in pair:
        if not (exists(file) and file.is_file()):
            raise MissingFileError(f"{file}: no such file; it must lie beside {path.name}")
        refuse_pointer(file)
    return pair


def read_param(path: Path) -> tuple[str, list[Line]]:
    """The text, with plain line ends, and the operators in it."""
    if path.stat().st_size > MAX_PARAM_BYTES:
        raise InputError(
            f"{path}: past the limit of {MAX_PARAM_BYTES >> 20} MiB for a .param file; "
            "check that it is not the .bin file"
        )
    text = path.read_text("utf-8-sig", ENCODING_ERRORS)
    header = re.match(rf"\s*{MAGIC}\s+(\d{{1,9}})[ \t]+\d+", text, re.ASCII)
    if not header:
        raise InputError(
            f"{path}: does not start with {MAGIC} and two counts, as a .param file in UTF-8 does; "
            "export the model again"
        )
    promised = int(header[1])
    rows = _rows(text[header.end() :].split("\n"), first=header[0].count("\n") + 1)
    # Both programs read as many lines as the header promises, and ignore the rest.
    lines = [_line(path, *row) for _, row in zip(range(promised), rows, strict=False)]
    if len(lines) < promised:
        raise InputError(
            f"{path}: promises {promised:,} operators and holds {len(lines):,}; "
            "it is cut short, or the count on its second line is wrong"
        )
    return text, lines


def write_param(path: Path, text: str) -> None:
    path.write_text(text, "utf-8", ENCODING_ERRORS, newline="\n")


def _rows(lines: Iterable[str], first: int) -> Iterator[tuple[int, list[str]]]:
    """Each operator's line number and words. A line that starts with an item continues the last."""
    start, row = first, list[str]()
    for number, line in enumerate(lines, first):
        words = WORD.findall(line)
        if row and words and "=" not in words[0]:
            yield start, row
            row = []
        if not row:
            start = number
        row += words
    if row:
        yield start, row


def _line(path: Path, number: int, words: list[str]) -> Line:
    if len(words) >= 4 and COUNT.fullmatch(words[2]) and COUNT.fullmatch(words[3]):
        outputs_at = 4 + int(words[2])
        items_at = outputs_at + int(words[3])
        if items_at <= len(words):
            inputs, outputs = words[4:outputs_at], words[outputs_at:items_at]
            return Line(number, words[0], words[1], inputs, outputs, words[items_at:])
    raise InputError(
        f"{path}, line {number}: expected a type, a name, two counts and that many operands; "
        "correct the line, or export the model again"
    )


def with_weights(
    lines: Iterable[Line], weights: Iterable[tuple[Line, Tensor]]
) -> list[tuple[str, str, list[str]]]:
    """Each operator's name and type, and the names of its weights."""
    owned = defaultdict(list)
    for line, tensor in weights:
        owned[line.name].append(tensor.name)
    return [(line.name, line.type, owned[line.name]) for line in lines]
