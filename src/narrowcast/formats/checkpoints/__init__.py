"""`.npy`, `.npz`, raw buffers, safetensors, PyTorch's files and checkpoint folders."""

from pathlib import Path

from narrowcast.formats.checkpoints import kinds
from narrowcast.formats.checkpoints.contents import SAFETENSORS
from narrowcast.formats.checkpoints.folder import ShardedModel, read_folder, weight_files
from narrowcast.formats.checkpoints.models import convert_alone
from narrowcast.options import Options
from narrowcast.results import Report
from narrowcast.storage.folders import list_folder
from narrowcast.storage.output import staged
from narrowcast.storage.tensor import Tensor


def convert(source: Path, destination: Path, options: Options) -> Report:
    """One file. For a folder, `api.folders` uses a `CheckpointConversion`."""
    report = Report(kinds.kind_of(source), source, None, source.stat().st_size, 0, [])
    with staged([destination], [source], overwrite=options.overwrite) as [output]:
        seen = source.absolute() if options.tensors.executor else source  # by other processes
        bundle = kinds.kind_for(output, report.format) == SAFETENSORS
        contents = kinds.read(seen, options, output.parent, bundle=bundle)
        convert_alone(contents, output, options, report)
    report.destination = destination
    return report


def tensors(source: Path, options: Options) -> list[Tensor]:
    """The values that a loader gets: each scaled weight is one tensor."""
    return [t for model in models_in(source, options) for t in model.seen_through().qualified]


def files(source: Path) -> list[Path]:
    return [source / name for name in list_folder(source).files] if source.is_dir() else [source]


def models_in(source: Path, options: Options) -> list[ShardedModel]:
    if not source.is_dir():
        return [ShardedModel([kinds.read(source, options)])]
    names = list_folder(source).files
    return read_folder(source, names, weight_files(source, names), options)[0]
