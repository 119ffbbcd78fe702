"""pnnx models: a `.pnnx.param` file of operators, and a `.pnnx.bin` archive of their weights."""

from pathlib import Path

from narrowcast.formats.pnnx.model import read
from narrowcast.formats.pnnx.retype import retype
from narrowcast.options import Options
from narrowcast.results import Report
from narrowcast.storage.archive import write_members
from narrowcast.storage.output import check_destinations, staged
from narrowcast.storage.parampair import MAGIC, existing_pair, pair_of, write_param
from narrowcast.storage.tensor import Tensor


def convert(source: Path, destination: Path, options: Options) -> Report:
    model, is_export = read(source), destination.suffix.lower() == ".onnx"
    outputs = [destination] if is_export else pair_of(destination)
    check_destinations(outputs, model.files, overwrite=options.overwrite)
    model, report = retype(model, options)
    report.source, report.destination = source, destination
    if is_export:
        from narrowcast.formats.pnnx.export import export

        return export(model, destination, options, report)
    with staged(outputs, model.files, overwrite=options.overwrite) as (param, archive):
        members = {name: [model.converted.get(name, data)] for name, data in model.members.items()}
        write_members(archive, members, options.progress)
        counts = f"{len(model.operators)} {sum(len(line.outputs) for line in model.operators)}"
        write_param(param, "".join(f"{line}\n" for line in (MAGIC, counts, *model.operators)))
    report.size_after, notes = pair_of(destination).size, report.notes
    if any(decision.kind == "input" and decision.converted for decision in report.decisions):
        notes.append("pnnx has no casts between operators, so the inputs changed type too.")
    if model.converted:
        notes.append("The script that pnnx generated names each type itself: change it to match.")
    return report


def tensors(source: Path, options: Options) -> list[Tensor]:
    return [tensor for _, tensor in read(source).weights.values()]


def files(source: Path) -> list[Path]:
    return list(existing_pair(source))
