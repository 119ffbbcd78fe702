"""Verifying a checkpoint by running it in transformers, before and after.

The reference is the source, computing in float32. The result first computes in its new type. If
that fails, its weights are judged alone, computing in float32, and `config.json` keeps its type.
"""

import math
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from msgspec import Struct
from msgspec.structs import replace

from narrowcast.errors import UnverifiedError
from narrowcast.formats.checkpoints.folder import ShardedModel
from narrowcast.numeric.formats import FLOAT32, Format
from narrowcast.options import Options
from narrowcast.results import Verification

if TYPE_CHECKING:
    from narrowcast.formats.checkpoints.runner.network import Run

BYTES_PER_WEIGHT = 7  # in float32, beside a 16-bit copy while it is loaded, and some room
LIBRARY_BYTES = 1 << 30
CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")


class NotRun(Exception):
    """Its message completes "The model was not run: "."""


class Verdict(Struct, frozen=True):
    verification: Verification
    computes: bool | None = None  # whether computing in the new type was right, if it was tried
    obstacle: str = ""  # why it was not


def verdict(
    before: ShardedModel, after: Callable[[], ShardedModel], target: Format | None, options: Options
) -> Verdict:
    """`target` is the type that the result should compute in, if that is to change."""
    checks, home = options.checks, before.shards[0].contents.path.parent
    try:
        if not checks.verify:
            raise NotRun("--no-verify")
        if not isinstance(before.config.get("model_type"), str):
            raise NotRun("its config.json names no model_type of transformers")
        if not (find_spec("torch") and find_spec("transformers")):
            raise NotRun("that needs pip install 'narrowcast[transformers]'")
        before = before.seen_through()
        refuse_too_large(sum(tensor.count for tensor in before.tensors))
        return _run(before, after().seen_through(), home, target, options)
    except NotRun as cause:
        if checks.verify and checks.is_specific:
            raise UnverifiedError(
                f"{home}: the model cannot be run ({cause}); leave out --inputs and --tolerance"
            ) from None
        return Verdict(Verification("skipped", str(cause)))


def refuse_too_large(weights: int) -> None:
    import psutil

    limits = [psutil.virtual_memory().available]
    if sys.platform == "linux":
        process = psutil.Process()
        used, (cap, _) = process.memory_info(), process.rlimit(psutil.RLIMIT_AS)
        limits += [cap - used.vms - LIBRARY_BYTES] * (cap != psutil.RLIM_INFINITY)
        with suppress(OSError, ValueError):  # a container's limit, or "max"
            limits.append(int(CGROUP_LIMIT.read_text()) - used.rss)
    if (needed := BYTES_PER_WEIGHT * weights + LIBRARY_BYTES) > (free := max(min(limits), 0)):
        raise NotRun(
            f"it is too large to run here, needing {needed / 2**30:.1f} GiB of memory where "
            f"{free / 2**30:.1f} are free"
        )


def _run(
    before: ShardedModel, after: ShardedModel, home: Path, target: Format | None, options: Options
) -> Verdict:
    checks = options.checks
    options.progress("Verifying", 0, 3)
    from narrowcast.formats.checkpoints.runner.judge import Judge

    try:
        from narrowcast.formats.checkpoints.runner.network import Network, quiet
    except (ImportError, OSError) as error:
        raise NotRun(f"transformers cannot be imported ({error})") from None
    with quiet():
        network = Network(before, home, checks.inputs)
        reference = network.reference
        judge = Judge(reference.outputs, network.vocabulary, checks, options.policy)
        computes, obstacle = None, ""
        if target and target.bits == 16 and not judge.coarse:
            options.progress("Verifying", 1, 3)
            try:
                run = network.run(after, target)
                differences = judge(run.outputs)
                miss = judge.miss(differences)
                obstacle = _obstacle(miss, run, reference, target) if miss else network.uncovered
            except NotRun as cause:
                obstacle = str(cause)
            computes = not obstacle
        if not computes:
            options.progress("Verifying", 2, 3)
            differences = judge(network.run(after, FLOAT32).outputs)
    origin: Literal["given", "made-up"] = "given" if checks.inputs else "made-up"
    result = Verification(
        "passed", "", origin, len(reference.outputs), judge.tolerance, differences
    )
    if miss := judge.miss(differences):
        advice = "choose a wider type, --keep some layers, or raise --tolerance"
        result = replace(result, status="failed", reason=f"{miss}; {advice}")
    return Verdict(result, computes, obstacle)


def _obstacle(miss: str, run: Run, reference: Run, target: Format) -> str:
    """Names the first layer that overflows, if one does."""
    lost = [name for name, peak in run.peaks.items() if peak == math.inf]
    lost = [name for name in lost if reference.peaks.get(name, math.inf) < math.inf]
    if not lost:
        return f"computing in {target}, {miss}"
    if (peak := reference.peaks[lost[0]]) > target.max:
        return f"the layer {lost[0]!r} overflows {target}, with values up to {peak:.3g}"
    return f"the layer {lost[0]!r} overflows {target}, or what leads into it does"
