"""Results as versioned JSON, and a conversion's JSON read back as a plan."""

import json
import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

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
SETTING_TYPES = {
    "to": list,
    "io": str,
    "weights_only": bool,
    "rounding": str,
    "overflow": str | None,
    "device": str,
    "opset": int | None,
}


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
        plan = json.loads(path.read_bytes())
        version, settings = plan["version"], plan["settings"]
        if version not in READABLE:
            raise ValueError(f"its version is {version!r}, and this release reads up to {VERSION}")
        for name, kind in SETTING_TYPES.items():
            if name in settings and not isinstance(settings[name], kind):
                raise ValueError(f"the setting {name!r} is malformed")
        if settings.get("device", "cuda") not in DEVICES:
            raise ValueError(f"its device {settings['device']!r} is unknown")
        return dict(settings), _replay(plan)
    except (
        ValueError,
        KeyError,
        TypeError,
        AttributeError,
        OverflowError,
        RecursionError,
    ) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        advice = "make one with `convert --report FILE.json`"
        raise InputError(f"{path}: not a plan ({cause}); {advice}") from error


def _replay(report: dict[str, Any]) -> Overrides:
    return Overrides(
        plan=None if report.get("copied") else tuple(map(_decision, report["decisions"])),
        rewrites=tuple(map(_rewrite, report.get("rewrites", ()))),
        parts={str(part["part"]): _replay(part) for part in report.get("parts", ())},
    )


def _rewrite(entry: dict[str, Any]) -> Rewrite:
    figure = entry.get("figure")
    if not isinstance(figure, int | float | None) or not math.isfinite(figure or 0):
        raise ValueError(f"the figure of the rewrite at {entry['subject']!r} is malformed")
    return Rewrite(str(entry["kind"]), str(entry["subject"]), figure)


def _decision(entry: dict[str, Any]) -> Decision:
    needed = {key: str(entry[key]) for key in ("kind", "name", "before", "after")}
    # A replay needs to know what was forced. Other reasons only pass on to its own report.
    text, forced = str(entry.get("reason", "")), Reason(Why.FORCE)
    cause = forced if text == str(forced) else Reason(Why.PLAN, text) if text else None
    optional = {key: str(entry.get(key, "")) for key in ("op", "variable")}
    return Decision(**needed, **optional, cause=cause)  # type: ignore[arg-type]
