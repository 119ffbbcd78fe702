"""What each output of a model is, told from the graph and the values, and its error as that."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from narrowcast.ir.graph import Graph, Role, Value
from narrowcast.ir.traversal import (
    CARRIERS,
    SHIFTING,
    downstream,
    is_float,
    is_plain,
    made_by,
    upstream,
)
from narrowcast.results import Difference
from narrowcast.storage.tensor import Array
from narrowcast.verify import measures
from narrowcast.verify.measures import relative_error, score_error

type Outputs = Mapping[str, Any]

SMALLEST_VOCABULARY = 1000
SHORTEST_SOUND = 4096  # samples
VOCODING = frozenset({"ConvTranspose", "DFT"})
FEWEST_CANDIDATES = 16  # rows of a detector
MOST_KINDS_OF_COLUMN = 8
FEW_COLUMNS = 16  # these are judged one by one
INPUT_LEVEL, STORED_LEVEL = 4, 32  # times the change on it
FOUND = 0.5  # a candidate with this score is a detection
# How many times the tolerance a relative error may be, where it is not what the user sees.
STATE_ALLOWANCE = 3
DISCARDED_ALLOWANCE = 30


class OutputKind(Struct, frozen=True):
    """A kind of output. Its error is the larger of its own and the relative L2 error."""

    measure: str  # in words, for the report
    # Given the output's name, all outputs on both sides, and the least level that counts.
    error: Callable[[str, Outputs, Outputs, float], float] | None = None
    allowance: float = 1  # for the relative L2 error
    classes: bool = False  # the last axis holds classes, so the top one means something

    def difference(self, name: str, got: Outputs, expected: Outputs, least: float) -> Difference:
        plain = measures.difference(name, got[name], expected[name], least)
        found = replace(plain, top1_agreement=plain.top1_agreement if self.classes else None)
        if not (self.error or self.allowance > 1) or plain.problem or not expected[name].size:
            return found
        try:
            own = self.error(name, got, expected, least) if self.error else 0
        except ValueError, IndexError:  # this call's outputs are not like the others
            return found
        if math.isnan(own):  # the reference itself holds NaN
            return found
        error = max(own, plain.error / self.allowance if self.allowance < math.inf else 0)
        return replace(found, error=error, centered_error=None, measure=self.measure)


FEATURES = OutputKind("relative L2 error")
LOGITS = OutputKind("relative L2 error", classes=True)
STATE = OutputKind("relative L2 error of state, divided by 3", allowance=STATE_ALLOWANCE)
TOKENS = OutputKind(
    "scaled root of the next-token divergence",
    lambda name, got, want, _: measures.token_error(got[name], want[name]),
    classes=True,
)
LABELS = OutputKind(
    "wrong labels", lambda name, got, want, _: measures.label_error(got[name], want[name])
)
LEVEL = OutputKind(
    "error of the change", lambda name, got, want, _: measures.level_error(got[name], want[name])
)
SOUND = OutputKind(
    "error of the spectrum",
    lambda name, got, want, least: measures.spectrum_error(got[name], want[name], least),
    math.inf,
)


def kinds(
    graph: Graph, seen: Sequence[Outputs], state: set[str], *, wide: bool
) -> dict[str, OutputKind]:
    """`seen` are outputs of the original. `wide` says that results keep their outputs' types."""
    raw = downstream(filter(is_float, graph.inputs), is_plain)
    found: dict[str, OutputKind] = {}
    for value in (port.value for port in graph.outputs):
        arrays = [outputs[value.name] for outputs in seen]
        floats = all(isinstance(x, np.ndarray) and x.dtype.kind == "f" for x in arrays)
        if not (floats and (arrays := [x for x in arrays if x.size])):
            found[value.name] = FEATURES
        elif value.name in state:
            found[value.name] = STATE
        else:
            found[value.name] = _kind(graph, value, arrays, raw, wide)
    if any(len(value.shape or ()) >= 3 for value in graph.inputs):
        found |= detections([name for name in found if name not in state], seen)
    return found


def _kind(
    graph: Graph, value: Value, arrays: list[Array], raw: Mapping[Value, None], wide: bool
) -> OutputKind:
    behind = upstream([value], lambda node: node.role in CARRIERS)
    nodes = [v.node for v in behind if v.node]
    roles = {node.role for node in nodes} - CARRIERS
    labelled = any(v.format and not is_float(v) for v in behind)
    joined = any(node.role is Role.MOVE and len(node.data) > 1 for node in nodes)
    if joined and (table := _table(arrays, labelled, wide)):
        return table
    if labelled and all(_is_whole(x).all() for x in arrays):
        return LABELS
    if roles & {Role.BOUNDED, Role.SOFTMAX} and all(_is_unit(x).all() for x in arrays):
        return OutputKind(
            "error of the scores",
            lambda name, got, want, _: score_error(got[name], want[name], ranked=wide),
            math.inf,
            classes=Role.SOFTMAX in roles,
        )
    synthesised = any(node.op in VOCODING for node in graph.nodes)
    if all(is_sound(x, synthesised) for x in arrays):
        return SOUND
    shifts = [node for node in nodes if node.role in SHIFTING]
    operands = [operand for node in shifts for operand in node.data]
    biased = any(v.tensor for v in operands) and any(made_by(v, Role.PRODUCT) for v in operands)
    classes = (biased or roles & {Role.PRODUCT, Role.SOFTMAX}) and arrays[0].ndim in (2, 3)
    reads_tokens = any(v.format and not is_float(v) for v in graph.inputs)
    is_vocabulary = arrays[0].ndim == 3 and arrays[0].shape[-1] >= SMALLEST_VOCABULARY
    if classes and reads_tokens and is_vocabulary:
        return TOKENS
    # The level comes from an input, or from a last bias. A bias must be far larger to count.
    biases = [*operands, *(v for n in nodes if n.role is Role.PRODUCT for v in n.data[2:])]
    from_input = any(v in raw for v in operands)
    if from_input or any(v.tensor for v in biases):
        least = INPUT_LEVEL if from_input else STORED_LEVEL
        if any(0 < least * np.std(x - measures.level_of(x)) < _rms(x) for x in arrays):
            return LEVEL
    return LOGITS if classes else FEATURES


def _is_whole(values: Array) -> Array:
    return np.asarray(values == np.round(values))


def _is_unit(values: Array) -> Array:
    return np.asarray((values >= 0) & (values <= 1))


def _rms(values: Array) -> float:
    return measures.norm(values.astype(np.float64)) / math.sqrt(values.size)


def is_sound(values: Array, synthesised: bool = False) -> bool:
    """One long axis, with values that swing round zero. Only a vocoder's may be a hiss."""
    length = values.shape[-1] if values.ndim else 0
    if length < SHORTEST_SOUND or values.size > 16 * length:
        return False
    wave = values.ravel().astype(np.float64)
    energy = wave @ wave
    smooth = wave[1:] @ wave[:-1] >= energy / 4
    return bool((smooth or synthesised) and wave.mean() ** 2 <= energy / wave.size / 4)


def _table(arrays: list[Array], labelled: bool, wide: bool) -> OutputKind | None:
    """Rows such as box, score and class id, in which large columns would drown the others."""
    for axis in (-1, -2, 1):
        if any(x.ndim < 2 or x.shape[axis] != arrays[0].shape[axis] for x in arrays):
            continue
        rows = np.concatenate([_rows(x, axis) for x in arrays])
        labels = _is_whole(rows).all(0) & labelled
        scores = _is_unit(rows).all(0) & ~labels
        runs = 1 + np.count_nonzero(np.diff(labels + 2 * scores))
        if 1 < runs <= MOST_KINDS_OF_COLUMN:
            break
    else:
        return None

    def error(name: str, got: Outputs, expected: Outputs, _: float) -> float:
        have, want = _rows(got[name], axis), _rows(expected[name], axis)
        others = np.flatnonzero(~(labels | scores))
        groups = others[:, None] if len(others) <= FEW_COLUMNS else others[None]
        errors = [relative_error(have[:, group], want[:, group]) for group in groups]
        if labels.any():
            errors.append(measures.label_error(have[:, labels], want[:, labels]))
        if scores.any():
            errors.append(score_error(have[:, scores], want[:, scores], ranked=wide))
        return max(errors)

    return OutputKind("error of the worst column", error)


def _rows(values: Array, axis: int) -> Array:
    return np.moveaxis(values, axis, -1).reshape(-1, values.shape[axis])


def detections(names: list[str], seen: Sequence[Outputs]) -> dict[str, OutputKind]:
    """Boxes and class scores for the same candidates, most of which the user discards."""
    arrays = {
        name: x
        for name in names
        if isinstance(x := seen[0][name], np.ndarray) and x.dtype.kind == "f" and x.ndim in (2, 3)
        if x.size and x.shape[-2] >= FEWEST_CANDIDATES
    }
    for boxes in (name for name, x in arrays.items() if x.shape[-1] == 4):
        for scores, x in arrays.items():
            if scores != boxes and x.shape[:-1] == arrays[boxes].shape[:-1]:
                rows = np.concatenate([_rows(outputs[scores], -1) for outputs in seen])
                confidence = _confidence(rows)
                if np.mean(confidence(rows).max(1) < FOUND) > 0.5:
                    return dict.fromkeys((boxes, scores), _detection_kind(scores, confidence))
    return {}


def _confidence(rows: Array) -> Callable[[Array], Array]:
    """How rows like these become the probability of each class of object."""
    usual = int(np.bincount(rows.argmax(1)).argmax())
    at_an_end = rows.shape[1] > 1 and usual in (0, rows.shape[1] - 1)
    background = at_an_end and np.median(rows[:, usual]) > (0.5 if _is_unit(rows).all() else 0)
    objects = np.arange(rows.shape[1]) != (usual if background else -1)
    if _is_unit(rows).all():
        return lambda x: x[:, objects]
    if background:
        return lambda x: np.exp(measures.log_softmax(x))[:, objects]
    return lambda x: (1 + np.tanh(x.astype(np.float64) / 2)) / 2


def _detection_kind(scores: str, confidence: Callable[[Array], Array]) -> OutputKind:
    def error(name: str, got: Outputs, expected: Outputs, _: float) -> float:
        have, want = (confidence(_rows(side[scores], -1)) for side in (got, expected))
        found = np.maximum(have, want).max(1) >= FOUND
        if name == scores:
            return relative_error(have[found], want[found], 1)
        return relative_error(*(_rows(side[name], -1)[found] for side in (got, expected)))

    return OutputKind("error of the detections", error, DISCARDED_ALLOWANCE)
