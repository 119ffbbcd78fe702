"""Running a checkpoint in transformers. This module alone imports neither that nor torch."""

import sys
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from narrowcast.formats.checkpoints.folder import ShardedModel
from narrowcast.options import Policy
from narrowcast.verify.workloads.episodes import CannotRun

if TYPE_CHECKING:
    from narrowcast.formats.checkpoints.runner.architecture import Architecture

BYTES_PER_WEIGHT = 7  # in float32, beside a 16-bit copy while it is loaded, and some room
LIBRARY_BYTES = 1 << 30
CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")


def architecture_of(model: ShardedModel, policy: Policy) -> Architecture:
    """Raises `CannotRun`."""
    if not isinstance(model.config.get("model_type"), str):
        raise CannotRun("its config.json names no model_type of transformers")
    libraries = ["torch", "transformers", *["compressed_tensors"] * bool(policy.scaled)]
    if not all(map(find_spec, libraries)):
        raise CannotRun("that needs pip install 'narrowcast[transformers]'")
    try:
        from narrowcast.formats.checkpoints.runner.architecture import Architecture
    except (ImportError, OSError) as error:
        raise CannotRun(f"transformers cannot be imported ({error})") from None
    return Architecture(model.config, model.tensors)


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
        raise CannotRun(
            f"it is too large to run here, needing {needed / 2**30:.1f} GiB of memory where "
            f"{free / 2**30:.1f} are free"
        )
