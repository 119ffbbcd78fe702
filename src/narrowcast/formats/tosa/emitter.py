"""Carrying out a plan: the tables of the converted blocks. The original's are not changed."""

from collections.abc import Iterable
from itertools import chain, count

from msgspec import Struct

from narrowcast.formats.tosa.importer import Description
from narrowcast.formats.tosa.model import Block, Operator
from narrowcast.formats.tosa.operators import FLOATS, MATMULS, accumulator
from narrowcast.formats.tosa.schema import OPERATOR_CODES, TYPE_CODES, Table
from narrowcast.ir.graph import Port, Role, Value
from narrowcast.numeric.formats import FLOAT32, Format
from narrowcast.numeric.modes import Mode
from narrowcast.planning.plan import Plan
from narrowcast.storage.pieces import Converted

LIKE_CAST = Mode(overflow="ieee")
DATA_FIELDS = ("data", "offset", "size")


class Site(Struct, frozen=True):
    """Where a value is produced. Its CASTs go right behind, so every reader sees them."""

    operators: list[Table]
    tensors: dict[str, Table]  # of the block


class Versions(Struct):
    """The tensors that stand for one value in each format that it is read in."""

    value: Value
    site: Site
    produced: Format | None
    named: Format | None  # the version that keeps the source's name
    names: dict[Format | None, str] = {}

    @property
    def name(self) -> str:
        return self.names[self.produced]


class Emitter:
    def __init__(self, description: Description, plan: Plan) -> None:
        self._sources, self._plan = description.tables, plan
        self._accumulate, blocks = description.options.accumulate, description.model.blocks
        self._taken = {
            table.get("name", "")
            for block in blocks
            for table in (*block.tensors.values(), *block.table.get("shapes", ()))
        }
        self._results = {port.value for block in blocks for port in block.ports}
        self.versions: dict[Value, Versions] = {}
        self.tables: dict[Block, Table] = {}
        for block in description.model.entries:
            self._block(block)

    def _block(self, block: Block) -> None:
        tensors = dict(block.tensors)
        sites = [Site([], tensors)]
        for value in block.values:
            self._define(value, self._plan.produced(value), sites[0])
        for operator in block.operators:
            sites.append(Site([], tensors))
            rewrite = self._float_cast if _is_float_cast(operator) else self._operator
            rewrite(operator, sites[-1])
        self.tables[block] = block.table | {
            "outputs": self._operands(block.ports),  # first, as it may add CASTs
            "operators": [table for site in sites for table in site.operators],
            "tensors": list(tensors.values()),
        }

    def _operator(self, operator: Operator, site: Site) -> None:
        table = operator.table | {"inputs": self._operands(operator.ports)}
        for body in operator.bodies:
            self._block(body)
        computed_in, format = self._retyped(operator), None
        if computed_in and operator.op in MATMULS:
            format = accumulator(computed_in, self._accumulate)
        elif computed_in and operator.attribute:
            table["attribute"] = operator.attribute | self._typed_attributes(operator, computed_in)
        table["outputs"] = [
            self._define(value, format or self._plan.produced(value), site)
            for value in operator.values
        ]
        site.operators.append(table)

    def _retyped(self, operator: Operator) -> Format | None:
        """The float type that an operator computes in, if its attributes must be set for it."""
        ports = operator.ports
        if not ports or not ports[0].node or ports[0].node.role is Role.OTHER:
            return None
        asked = self._plan.converts(ports[0].variable) or self._accumulate
        format = self._plan.consumed(ports[0])
        return format if asked and format in FLOATS else None

    def _typed_attributes(self, operator: Operator, format: Format) -> Table:
        if "acc_type" in operator.attribute:
            return {"acc_type": TYPE_CODES[accumulator(format, self._accumulate)]}
        # A ReLU's bound, the largest float32, becomes infinity: no bound, also on the way back.
        bounds = operator.bounds.items()
        return {key: Converted(b, format, LIKE_CAST) for key, b in bounds if b.format is not format}

    def _float_cast(self, cast: Operator, site: Site) -> None:
        """A CAST of the model's own, which may now have nothing to do."""
        [port], [value] = cast.ports, cast.values
        source, format = self.versions[port.value], self._plan.produced(value)
        if source.produced is format and value not in self._results:
            self.versions[value] = source
            del site.tensors[value.name]
            return
        table = cast.table | (_bare("IDENTITY") if source.produced is format else {})
        inputs, outputs = [self._to_cast(source, format)], [self._define(value, format, site)]
        site.operators.append(table | {"inputs": inputs, "outputs": outputs})

    def _define(self, value: Value, format: Format | None, site: Site) -> str:
        """The model's inputs and outputs keep their names, on the outer side of any CAST."""
        outside = (self._plan.consumed(port) for port in value.uses if port.node is None)
        named = next(outside, format) if value.node or value.tensor else format
        versions = self.versions[value] = Versions(value, site, format, named)
        if format is named is value.format:
            versions.names[format] = value.name
        else:
            self._declare(versions, format, self._plan.mode(value))
        return versions.name

    def _operands(self, ports: Iterable[Port]) -> list[str]:
        return [
            self._read_as(self.versions[port.value], self._plan.consumed(port))
            if port.value in self.versions
            else port.value.name  # a variable
            for port in ports
        ]

    def _read_as(self, versions: Versions, format: Format | None) -> str:
        if format not in versions.names:
            # Zero points and the fill of PAD must be constants, so a single number is stored again.
            if (tensor := versions.value.tensor) and tensor.count == 1:
                op, inputs, mode = "CONST", [], LIKE_CAST
            else:
                op, inputs, mode = "CAST", [self._to_cast(versions, format)], None
            outputs = [self._declare(versions, format, mode)]
            versions.site.operators.append(_bare(op) | {"inputs": inputs, "outputs": outputs})
        return versions.names[format]

    def _to_cast(self, versions: Versions, format: Format | None) -> str:
        """There is no CAST between float16 and bfloat16: it goes by way of float32."""
        is_direct = format in (FLOAT32, versions.produced)
        return versions.name if is_direct else self._read_as(versions, FLOAT32)

    def _declare(self, versions: Versions, format: Format | None, mode: Mode | None) -> str:
        """Add a version's tensor to its block. With a `mode`, it holds a constant's data."""
        assert format
        value, name = versions.value, versions.value.name
        if format is not versions.named:
            stem = f"{name}_{format.short_name}"
            candidates = chain([stem], (f"{stem}_{number}" for number in count(2)))
            self._taken.add(name := next(free for free in candidates if free not in self._taken))
        table = self._sources[value] | {"name": name, "type": TYPE_CODES[format]}
        if not (mode and value.tensor):
            table = {key: item for key, item in table.items() if key not in DATA_FIELDS}
        elif format is not value.format:
            table["data"] = Converted(value.tensor, format, mode)
        versions.site.tensors[name], versions.names[format] = table, name
        return name


def _is_float_cast(operator: Operator) -> bool:
    node = operator.values[0].node if operator.values else None
    if not (node and node.role is Role.CAST):
        return False
    return all(value.format in FLOATS for value in (*node.data, *node.outputs))


def _bare(op: str) -> Table:
    code = OPERATOR_CODES[op]
    return {"op": code, "attribute_type": code, "attribute": {}, "location": {"text": ""}}
