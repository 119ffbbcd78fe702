"""Results as versioned JSON, and a conversion's JSON read back as a plan."""

import json
import math
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypedDict

import msgspec
from msgspec import Struct

from narrowcast.devices import DEVICES
from narrowcast.errors import InputError
from narrowcast.options import Overrides
from narrowcast.reasons import Reason, Why
from narrowcast.results import Comparison, Decision, Report, Rewrite

if TYPE_CHECKING:
    from narrowcast.inspection import Inspection

VERSION = 2
READABLE = (1, 2)  # version 1 has no rewrites, parts, device or opset


class Settings(TypedDict, total=False):
    to: list[str]
    io: str
    weights_only: bool
    rounding: str
    overflow: str | None
    device: str
    opset: int | None


class _Decision(Struct):
    kind: Literal["tensor", "node", "input", "output"]
    name: str
    before: str
    after: str
    reason: str = ""
    op: str = ""
    variable: str = ""


class _Plan(Struct):
    """What a replay needs of a report, and of each of its parts."""

    decisions: list[_Decision]
    rewrites: tuple[Rewrite, ...] = ()
    overridable: tuple[str, ...] = ()
    parts: list[_Plan] = []
    part: str = ""
    copied: str = ""


def document(result: Report | Comparison | Inspection) -> str:
    """Strict JSON: infinities and NaNs are the strings "inf", "-inf" and "nan"."""
    head = {"version": VERSION, "kind": type(result).__name__.lower()}
    return json.dumps(head | _plain(result), indent=1, allow_nan=False) + "\n"


def _plain(value: Any) -> Any:
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, Reason):
        return _plain(value._asdict() | {"kind": value.kind.name.lower()})
    if isinstance(value, Struct):
        names = (name for name in value.__struct_fields__ if name != "model")
        plain = {name: _plain(getattr(value, name)) for name in names}
        return plain | {"reason": value.reason} if isinstance(value, Decision) else plain
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, Path) or (isinstance(value, float) and not math.isfinite(value)):
        return str(value)
    return value


def read_plan(path: Path) -> tuple[dict[str, Any], Overrides]:
    """The settings of a conversion's report, and its decisions and rewrites."""
    try:
        stored = json.loads(path.read_bytes(), parse_constant=str)
        if (version := stored["version"]) not in READABLE:
            raise ValueError(f"its version is {version!r}, and this release reads up to {VERSION}")
        settings = msgspec.convert(stored["settings"], Settings)
        if settings.get("device", "cuda") not in DEVICES:
            raise ValueError(f"its device {settings['device']!r} is unknown")
        return dict(settings), _replay(msgspec.convert(stored, _Plan))
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        advice = "make one with `convert --report FILE.json`"
        raise InputError(f"{path}: not a plan ({cause}); {advice}") from error


def _replay(plan: _Plan) -> Overrides:
    if not all(math.isfinite(rewrite.figure or 0) for rewrite in plan.rewrites):
        raise ValueError("the figure of a rewrite is infinite")
    return Overrides(
        plan=None if plan.copied else tuple(map(_decision, plan.decisions)),
        rewrites=plan.rewrites,
        overridable=plan.overridable,
        parts={part.part: _replay(part) for part in plan.parts},
    )


def _decision(d: _Decision) -> Decision:
    # A replay needs to know what was forced. Other reasons only pass on to its own report.
    reason = Reason(Why.FORCE) if d.reason == Why.FORCE.value else Reason(Why.PLAN, d.reason)
    return Decision(
        d.kind, d.name, d.before, d.after, reason if d.reason else None, d.op, d.variable
    )
