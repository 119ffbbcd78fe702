"""Whether a stored tensor can move to another format, from its measured values."""

from narrowcast.numeric.formats import Format
from narrowcast.numeric.modes import Mode
from narrowcast.numeric.stats import RoundingStats
from narrowcast.options import Policy
from narrowcast.reasons import Reason, Why

# Plain rounding costs about 0.43 roundoffs of relative L2 error; four times that is the limit.
ALLOWED_ROUNDOFFS = 1.75
ALMOST_NOTHING = 0.05  # of the values that the user meant to convert; less is refused
NEAREST = ("nearest-even", "nearest-away")


def mode_of(policy: Policy, *, forced: bool = False) -> Mode:
    """The mode to write a tensor in. Under --force alone, what is too large overflows."""
    overflow = policy.overflow or ("ieee" if forced else "raise")
    return Mode(policy.rounding, overflow, seed=policy.seed)


def overflows(stats: RoundingStats, target: Format, policy: Policy) -> bool:
    """Statistics assume rounding to nearest; other modes may overflow from just past the end."""
    return stats.overflowed > 0 or (policy.rounding not in NEAREST and stats.peak > target.max)


def why_unrepresentable(
    stats: RoundingStats, source: Format, target: Format, policy: Policy
) -> Reason | None:
    """Why the tensor should keep its format, or None if rounding is all that it suffers."""
    if overflows(stats, target, policy):
        return None if policy.overflow else Reason(Why.OVERFLOW, target.name, stats.peak)
    if not source.is_float:
        return Reason(Why.INEXACT, target.name) if stats.relative_error else None
    if stats.relative_error > ALLOWED_ROUNDOFFS * target.roundoff:
        return Reason(Why.UNDERFLOW, target.name, stats.relative_error)
    return None
