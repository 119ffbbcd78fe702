"""The tensors that stand for one value in each format that it is read in."""

from itertools import chain, count

from msgspec import Struct

from narrowcast.formats.tosa.reader import Table
from narrowcast.formats.tosa.schema import OPERATOR_CODES, TYPE_CODES
from narrowcast.ir.graph import Value
from narrowcast.numeric.formats import FLOAT32, Format
from narrowcast.numeric.modes import Mode
from narrowcast.storage.pieces import Converted

LIKE_CAST = Mode(overflow="ieee")
DATA_FIELDS = ("data", "offset", "size")


class Site(Struct, frozen=True):
    """Where a value is produced. Its CASTs go right behind, so every reader sees them."""

    operators: list[Table]
    tensors: dict[str, Table]  # of the block
    taken: set[str]  # all names in the model


class Versions(Struct):
    value: Value
    table: Table  # as in the source
    site: Site
    produced: Format | None
    named: Format | None  # the version that keeps the source's name
    _names: dict[Format | None, str] = {}

    @property
    def name(self) -> str:
        return self._names[self.produced]

    def define(self, mode: Mode) -> None:
        """Declare the version that is produced. A constant's data is rounded by `mode`."""
        if self.produced is self.named is self.value.format:
            self._names[self.produced] = self.value.name
        else:
            self._declare(self.produced, mode if self.value.tensor else None)

    def name_as(self, format: Format | None) -> str:
        if format in self._names:
            return self._names[format]
        # Zero points and the fill of PAD must be constants, so a single number is stored again.
        if self.value.tensor and self.value.tensor.count == 1:
            operator, inputs = bare_operator("CONST"), []
        else:
            operator, inputs = bare_operator("CAST"), [self.name_to_cast(format)]
        name = self._declare(format, None if inputs else LIKE_CAST)
        self.site.operators.append(operator | {"inputs": inputs, "outputs": [name]})
        return name

    def name_to_cast(self, format: Format | None) -> str:
        """There is no CAST between float16 and bfloat16: it goes by way of float32."""
        return self.name if format in (FLOAT32, self.produced) else self.name_as(FLOAT32)

    def _declare(self, format: Format | None, mode: Mode | None) -> str:
        assert format
        name = self._names[format] = (
            self.value.name if format is self.named else self._fresh(format)
        )
        table = self.table | {"name": name, "type": TYPE_CODES[format]}
        if not (mode and self.value.tensor):
            table = {key: item for key, item in table.items() if key not in DATA_FIELDS}
        elif format is not self.value.format:
            table["data"] = Converted(self.value.tensor, format, mode)
        self.site.tensors[name] = table
        return name

    def _fresh(self, format: Format) -> str:
        stem = f"{self.value.name}_{format.short_name}"
        candidates = chain([stem], (f"{stem}_{number}" for number in count(2)))
        name = next(name for name in candidates if name not in self.site.taken)
        self.site.taken.add(name)
        return name


def bare_operator(op: str) -> Table:
    code = OPERATOR_CODES[op]
    return {"op": code, "attribute_type": code, "attribute": {}, "location": {"text": ""}}
