"""Experts that a checkpoint stacks in one tensor, where compressed-tensors wants a layer each."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from narrowcast.formats.checkpoints.config import Config
from narrowcast.formats.checkpoints.scaled import config as configs
from narrowcast.formats.checkpoints.scaled.decoding import Decoded, Stacked
from narrowcast.formats.checkpoints.scaled.loaders import transposes_stacks
from narrowcast.numeric.formats import FLOAT32
from narrowcast.storage.tensor import Tensor

# The layers of each expert that a stack holds, one after another.
LAYERS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
STACK = re.compile(rf"(.*\bexperts)\.({'|'.join(LAYERS)})")
LAYER = re.compile(r"(.*\bexperts)\.(\d{1,6})\.(gate_proj|up_proj|down_proj)\.weight")


class Matrix(NamedTuple):
    """A linear layer's weight, as rows of a tensor."""

    name: str
    outer: tuple[slice, ...]  # which matrix of a stack
    rows: range


def is_stack(tensor: Tensor) -> bool:
    """Also under the names of gpt-oss, Granite, Aria and Nemotron, which are never separated."""
    pattern = r"experts\.\w+(proj|weight|fc\d\.weight)$|moe\.(in|out)put_linear\.weight$"
    return len(tensor.shape) == 3 and bool(re.search(pattern, tensor.name))


def is_separable(tensor: Tensor, config: Config) -> bool:
    if transposes_stacks(config) is None or not (known := STACK.fullmatch(tensor.name)):
        return False
    return oriented(tensor, config).shape[1] % len(LAYERS[known[2]]) == 0


def oriented(tensor: Tensor, config: Config) -> Tensor:
    """With a row for each output, as a linear layer has."""
    is_transposed = len(tensor.shape) == 3 and transposes_stacks(config)
    return tensor.transposed((0, 2, 1)) if is_transposed else tensor


def matrices(tensor: Tensor) -> Iterator[Matrix]:
    """The layers of an oriented stack, or the one that a matrix is."""
    if not (len(tensor.shape) == 3 and (match := STACK.fullmatch(tensor.name))):
        yield Matrix(tensor.name, (), range(tensor.shape[0]))
        return
    rows = tensor.shape[1] // len(LAYERS[match[2]])
    for expert in range(tensor.shape[0]):
        for place, layer in enumerate(LAYERS[match[2]]):
            name = f"{match[1]}.{expert}.{layer}.weight"
            own = range(place * rows, (place + 1) * rows)
            yield Matrix(name, (slice(expert, expert + 1),), own)


def restacked(tensors: Sequence[Tensor], config: Config) -> list[Tensor]:
    """Decoded experts in the stacks that the unquantized model has."""
    if not (transposes_stacks(config) or configs.was_stacked(config)):
        return list(tensors)
    found, modules = [], defaultdict[str, dict[tuple[int, str], Tensor]](dict)
    for tensor in tensors:
        if match := LAYER.fullmatch(tensor.name):
            modules[match[1]][int(match[2]), match[3]] = tensor
        else:
            found.append(tensor)
    for module, held in modules.items():
        count = 1 + max(expert for expert, _ in held)
        for stack, layers in LAYERS.items():
            wanted = [held.get((expert, layer)) for expert in range(count) for layer in layers]
            parts = [t.data for t in wanted if t and isinstance(t.data, Decoded)]
            if len(parts) < len(wanted) or len({part.stack for part in parts}) > 1:
                raise configs.unknown_layout(f"the experts of {module!r} are not all scaled alike")
            _, rows, columns = parts[0].stack
            shape = (count, rows * len(layers), columns)
            tensor = Tensor(f"{module}.{stack}", FLOAT32, shape, Stacked(parts, shape))
            found.append(oriented(tensor, config))
    return found
