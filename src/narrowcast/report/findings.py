"""What a conversion's summary and its page both say: the outcome, the costs and the caveats."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from operator import attrgetter
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from narrowcast import results
from narrowcast.devices import CPU
from narrowcast.numeric.encodings import SCALED
from narrowcast.numeric.formats import BY_NAME
from narrowcast.reasons import Why
from narrowcast.report.text import counted, percent, size
from narrowcast.results import Comparison, Decision, Difference, ProviderRun, Report, Verification

type Tone = Literal["good", "unsure", "bad", "plain"]

GOOD_SHARE = 0.75  # of the stored bytes: with less converted, a verified result is still poor
GOOD_COMPUTE_SHARE = 0.5  # the same, of the MatMul-like nodes
NEGLIGIBLE = 0.001  # a share that is not worth a figure
MOST_PLACES = 12  # for one reason; more are given by the modules that hold them
BY_ERROR = attrgetter("error")
NUMBER = re.compile(r"\d+")
# What exporters call a node or a tensor that the model's author gave no name.
GENERATED = re.compile(
    r"(onnx::\w+|/?(node_)?[A-Z][A-Za-z]*(_+\d+)+(_output_\d+)?|/?Constant\w*|(node|val)_\w+|\d+)"
)


class Share(Struct, frozen=True):
    label: str
    converted: int
    total: int


class Cost(Struct, frozen=True):
    """All that keeps one type for one reason."""

    reason: str
    type: str
    bytes: int  # of stored tensors
    size: float  # as a share of all stored bytes
    traffic: float  # as a share of all activation traffic
    count: int
    places: list[str]  # layer patterns, the costliest first

    @property
    def amount(self) -> str:
        parts = [f"{size(self.bytes)}"] if self.size >= NEGLIGIBLE else []
        parts += [f"{percent(self.traffic)} of traffic"] if self.traffic >= NEGLIGIBLE else []
        return ", ".join(parts)


def decisions_of(report: Report) -> list[Decision]:
    return list(chain.from_iterable(part.decisions for part in (report, *report.parts)))


def outcome(report: Report) -> tuple[Tone, str]:
    """The verdict in one line, with the device that it holds for."""
    decisions, check = decisions_of(report), report.verification
    types = " and ".join(dict.fromkeys([d.after for d in decisions if d.converted]))
    done = f"converted to {types}" if types else "nothing needed converting"
    if decisions and not types:
        done = "nothing was converted"
    is_refused = report.refusal and not report.destination
    device = f" for {check.device}" if check and check.device else ""
    checks = (part.verification for part in (report, *report.parts) if part.verification)
    if run := next((each.provider for each in checks if each.provider), None):
        device += f"{device and ' and'} on {run.name}"
    if check and check.status == "failed" and (_misses(check) or not is_refused):
        written = "written all the same" if report.destination else "nothing was written"
        return "bad", f"Failed verification{device}: {written}"
    if is_refused:
        return "bad", f"Not converted{device}: nothing was written"
    if check is None or not types:
        return "unsure" if decisions and not types else "plain", done.capitalize()
    if check.status == "skipped":
        return "unsure", f"Not verified: {done}{device}"
    if loss := _loss(decisions, check):
        return "unsure", f"Verified{device}, with a loss: {done}, which {loss}"
    if share := _shortfall(decisions, check):
        return "unsure", f"Verified{device}, but only {share} are {types}"
    return "good", f"Verified{device}: {done}"


def _shortfall(decisions: list[Decision], check: Verification) -> str:
    """The share of the weights, or else of the computation, if too little of it was converted."""
    converted = [d for d in decisions if d.converted]
    stored, moved = sum(map(_bytes, decisions)), sum(map(_bytes, converted))
    if moved < GOOD_SHARE * stored:
        return f"{percent(moved / stored)} of the weights"
    is_float = any(BY_NAME[d.after].is_float for d in converted if d.after in BY_NAME)
    heavy = [d for d in decisions if d.heavy and not (d.cause and d.cause.kind is Why.WEIGHTS_ONLY)]
    narrow = sum(d.converted for d in heavy)
    if is_float and check.device != CPU.name and narrow < GOOD_COMPUTE_SHARE * len(heavy):
        return f"{percent(narrow / len(heavy))} of the MatMul-like nodes"
    return ""


def _loss(decisions: list[Decision], check: Verification) -> str:
    """What a float format of 8 or 4 bits did to the worst output, in plain words."""
    types = {d.after for d in decisions if d.converted}
    is_lossy = any(name in SCALED or name.startswith("float8") for name in types)
    if not (is_lossy and check.outputs):
        return ""
    worst = max(check.outputs, key=lambda d: d.error / (d.allowed(check.tolerance or 0) or 1))
    if worst.measure == "relative L2 error":
        return f"changes {worst.name} by {percent(worst.error)}"
    if worst.top1_agreement is not None:
        return f"changes {percent(1 - worst.top1_agreement)} of the top choices"
    return f"has an error of {worst.error:.2g} ({worst.measure})"


def status(part: Report) -> str:
    """A few words on one model of a folder."""
    check = part.verification
    if part.copied or check is None or check.status == "skipped":
        return f"copied, {part.copied}" if part.copied else "not run"
    text = "verified" if check.status == "passed" else "failed"
    text += " on your inputs" if check.inputs == "given" else ""
    return text + (f", error {max(d.error for d in check.outputs):.2g}" if check.outputs else "")


def shares(report: Report) -> list[Share]:
    """How many tensors and nodes were converted. A node has a decision for each of its types."""
    converted, total = Counter[str](), Counter[str]()
    for part in (report, *report.parts):
        tensors = [d.converted for d in part.decisions if d.kind == "tensor"]
        converted["tensor"] += sum(tensors)
        total["tensor"] += len(tensors)
        nodes = [d for d in part.decisions if d.kind == "node"]
        for label, heavy in (("MatMul-like node", True), ("other node", False)):
            converted[label] += len({d.name for d in nodes if d.heavy == heavy and d.converted})
            total[label] += len({d.name for d in nodes if d.heavy == heavy})
    return [Share(label, converted[label], count) for label, count in total.items() if count]


def costs(decisions: list[Decision]) -> list[Cost]:
    """What each reason keeps wide, the costliest first."""
    groups: dict[tuple[str, str], list[Decision]] = defaultdict(list)
    for decision in decisions:
        if not decision.converted:
            groups[decision.reason, decision.before].append(decision)
    stored = sum(map(_bytes, decisions)) or 1
    moved = sum(decision.traffic for decision in decisions) or 1
    found = []
    for (reason, before), kept in groups.items():
        weights: dict[str, float] = defaultdict(float)
        for place, d in zip(_patterns(map(_place, kept)), kept, strict=True):
            weights[place] += _bytes(d) / stored + d.traffic / moved + 1e-9 * (1 + 1e3 * d.heavy)
        places = _outline(weights)
        held, traffic = sum(map(_bytes, kept)), sum(d.traffic for d in kept)
        count = len({(d.kind, d.name) for d in kept})
        found.append(Cost(reason, before, held, held / stored, traffic / moved, count, places))
    return sorted(found, key=lambda cost: (-cost.size - cost.traffic, -cost.count))


def as_judged(differences: list[Difference], tolerance: float | None) -> list[Difference]:
    """An output that misses by its centered error alone shows that figure, which explains it."""
    return [
        replace(d, error=d.severity, measure="error in the differences within each row")
        if d.error <= d.allowed(tolerance or 0) < d.severity
        else d
        for d in differences
    ]


def alike(differences: list[Difference]) -> list[tuple[str, Difference]]:
    """The worst of each run of numbered outputs, with a name for the run. The worst comes first."""
    groups: dict[str, list[Difference]] = defaultdict(list)
    for pattern, d in zip(_patterns(d.name for d in differences), differences, strict=True):
        groups[pattern].append(d)
    worst = [
        (f"{pattern} (worst of {len(group):,})" if group[1:] else pattern, max(group, key=BY_ERROR))
        for pattern, group in groups.items()
    ]
    return sorted(worst, key=lambda pair: -pair[1].error)


def figure(difference: Difference) -> str:
    if difference.problem or difference.measure == results.TAKEN_OVER:
        return difference.problem or difference.measure
    text = f"error {difference.error:.2g}"
    if difference.tolerance is not None:
        text += f" of {difference.tolerance:g} allowed"
    text += f" ({difference.measure.replace('L2 error', 'L2')})"
    if difference.top1_agreement is not None:
        text += f"; same top choice in {percent(difference.top1_agreement)}"
    return text


def evidence(check: Verification) -> str:
    """What the model was run on."""
    inputs = "your inputs" if check.inputs == "given" else "made-up inputs"
    text = f"Run on {counted(check.batches, 'sample')} of {inputs}" if check.batches else "Checked"
    text += f", for up to {check.steps:,} steps" if check.steps > 1 else ""
    return text if check.tolerance is None else f"{text}, with a tolerance of {check.tolerance:g}"


def remarks(report: Report) -> Iterator[str]:
    """Whole sentences on what the figures do not show."""
    check, decisions = report.verification, decisions_of(report)
    measured = sorted((d for d in decisions if d.converted and d.error is not None), key=BY_ERROR)
    if measured and not measured[-1].error:
        yield "Tensor error: none, as every value is exact in its new type."
    elif measured:
        typical, worst = measured[len(measured) // 2], measured[-1]
        yield (
            f"Tensor error (relative L2): typically {typical.error:.2g}, "
            f"at worst {worst.error:.2g} in {worst.name}."
        )
    if check is None and measured:
        yield "The model was not run: only its stored tensors were measured."
    if check and check.status == "skipped":
        yield f"The model was not run: {check.reason.rstrip('.')}."
    if check and check.narrow_sum_error is not None and not report.refusal:
        yield (
            f"With 16-bit sums, as on WebGPU, expect an error of {check.narrow_sum_error:.2g}; "
            "--device webgpu converts for that."
        )
    for part in (report, *report.parts):
        yield from (f"{part.part}: {text}" if part.part else text for text in _of_one(part, check))
    kinds = Counter(r.phrase for part in (report, *report.parts) for r in part.rewrites)
    if kinds:
        listed = ", ".join(f"{kind} ({count:,})" for kind, count in kinds.most_common())
        yield f"Changed to suit 16 bits, without changing what it computes: {listed}."
    yield from report.notes
    # A folder's models tend to get the same notes, with other figures.
    notes: dict[str, dict[str, str]] = defaultdict(dict)
    for part in report.parts:
        for note in part.notes:
            alike_notes = notes[NUMBER.sub("", note)]
            (notes[note] if part.part in alike_notes else alike_notes)[part.part] = note
    for by_part in notes.values():
        name, note = next(iter(by_part.items()))
        others = f" (and {len(by_part) - 1} more)" if len(by_part) > 1 else ""
        yield f"{name}{others}: {note}" if report.parts[1:] else note


def _of_one(report: Report, overall: Verification | None) -> Iterator[str]:
    if not (check := report.verification):
        return
    if check.status == "skipped" and overall and overall.status != "skipped":
        yield f"The model was not run: {check.reason.rstrip('.')}."
    if trade := check.trade_off:
        yield f"--tolerance {trade.tolerance:g} would give {percent(trade.size)} of the size."
    yield from _provider_remarks(check.provider)


def comparison_remarks(result: Comparison) -> Iterator[str]:
    for part in (result, *result.parts):
        sentences = [*_provider_remarks(part.provider), *part.notes]
        if point := part.first_divergence:
            sentences.append(
                f"First goes wrong at {point.name} ({point.op}, {point.type}): "
                f"error {point.error:.2g}, values up to {point.peak:.3g}."
            )
        yield from (f"{part.part}: {text}" if part.part else text for text in sentences)


def _provider_remarks(run: ProviderRun | None) -> Iterator[str]:
    if run is None:
        return
    if run.seconds_before is not None and run.seconds_after is not None:
        times = run.seconds_before, run.seconds_after
        before, after = (f"{1e3 * s:,.{2 if s < 0.01 else 0}f} ms" for s in times)
        yield f"One call on {run.name} took {before} before, and takes {after} now."
    if run.name == CPU.provider:
        return
    places = list(dict.fromkeys(_patterns(run.fallbacks)))
    names = f": {', '.join(places[:3])}{' and others' if places[3:] else ''}" if places else ""
    count = counted(len(run.fallbacks), "node") if places else "No node"
    yield f"{count} fell back from {run.name} to the CPU{names}."


def _misses(check: Verification) -> bool:
    return any(d.severity > d.allowed(check.tolerance or 0) for d in check.outputs)


def _bytes(decision: Decision) -> int:
    format = BY_NAME.get(decision.before)
    return decision.elements * format.bits // 8 if format else 0


def _place(decision: Decision) -> str:
    """The layer that a node or a tensor is in, as far as its name tells."""
    name = re.sub(r"#\d+$", "", decision.name)  # how the importer tells equal names apart
    scope, _, last = name.rpartition("/")
    if decision.kind in ("input", "output"):
        return decision.name
    is_generated = last == decision.op or GENERATED.fullmatch(last) or "_output_" in last
    if not (is_generated or name.startswith("/")):  # as torch's paths do, which end in an operator
        return name
    scope = re.sub(r"/[A-Z][A-Za-z]*_\d+$", "", scope)  # the node that a rewrite replaced
    return scope.strip("/") or (f"{decision.op} nodes" if decision.op else "unnamed tensors")


def _outline(weights: Mapping[str, float]) -> list[str]:
    """The places, the costliest first, with their names cut back until few are left."""
    paths = {place: re.split(r"[./]", place) for place in weights}
    for depth in range(max(map(len, paths.values())), 0, -1):
        modules: dict[tuple[str, ...], list[str]] = defaultdict(list)
        for place, path in paths.items():
            modules[tuple(path[:depth])].append(place)
        if sum(len(paths[held[0]]) > 1 for held in modules.values()) <= MOST_PLACES:
            break
    ranked = sorted(modules.items(), key=lambda item: -sum(map(weights.__getitem__, item[1])))
    return [held[0][: len(".".join(path))] if held[1:] else held[0] for path, held in ranked]


def _patterns(names: Iterable[str]) -> list[str]:
    """Each name, with `*` for the numbers that differ among names that are otherwise equal."""
    names = list(names)
    shapes = [NUMBER.sub("0", name) for name in names]
    numbers: dict[str, list[str]] = {}
    for shape, name in zip(shapes, names, strict=True):
        own = NUMBER.findall(name)
        seen = numbers.setdefault(shape, own)
        numbers[shape] = [a if a == b else "*" for a, b in zip(seen, own, strict=True)]
    patterns = {
        shape: "".join(a + b for a, b in zip(shape.split("0"), [*found, ""], strict=True))
        for shape, found in numbers.items()
    }
    return [patterns[shape] for shape in shapes]
