"""The runs of the original that a result must repeat, and the ranges of values that they show."""

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from narrowcast.ir.graph import Graph
from narrowcast.options import Checks
from narrowcast.planning.analysis import Range
from narrowcast.storage.progress import Progress
from narrowcast.verify.workloads.episodes import CannotRun, Episode, Original, holds_floats
from narrowcast.verify.workloads.interface import Interface
from narrowcast.verify.workloads.recording import Recorder
from narrowcast.verify.workloads.stress import Growth, stress

# How many times larger a value may get on other inputs than it was on these.
HEADROOM = {"given": 4, "synthetic": 8, "stress": 2}


class Workload(Struct, frozen=True):
    episodes: list[Episode]
    growth: Growth | None = None
    notes: list[str] = []  # for the user, such as which of their files were not run
    interface: Interface | None = None  # None if the loader prepares the inputs itself

    @property
    def given(self) -> bool:
        return self.episodes[0].origin == "given"

    @property
    def binding(self) -> list[Episode]:
        """Those that the verdict rests on: the user's, or else the synthetic ones."""
        origin = self.episodes[0].origin
        return [e for e in self.episodes if e.origin == origin and e.allowance == 1]

    def ranges(self, graph: Graph) -> dict[str, Range]:
        peaks: dict[str, float] = {}
        limits: dict[str, float] = {}
        for episode in self.episodes:
            for key, peak in (item for step in episode.steps for item in step.result.peaks.items()):
                peaks[key] = max(peaks.get(key, 0), peak * (episode.origin != "stress"))
                limits[key] = max(limits.get(key, 0), peak * HEADROOM[episode.origin])
        for key, peak in self.growth.peaks(graph).items() if self.growth else ():
            limits[key] = max(limits.get(key, 0), peak * HEADROOM["stress"])
        sizes = self._sizes()
        for key, limit in limits.items():
            peaks[key] = peaks.get(key) or limit / HEADROOM["stress"]
        return {
            key: Range(peak, limits[key] / peak if peak else 1, sizes.get(key))
            for key, peak in peaks.items()
        }

    def _sizes(self) -> dict[str, int]:
        sizes: dict[str, int] = {}
        steps = (step for episode in self.binding for step in episode.steps)
        for step in sorted(steps, key=lambda step: step.result.work):
            sizes |= {key: size for key, size in step.result.sizes.items() if size}
        if (growth := self.growth) and growth.to_usual:
            for key, size in growth.long.sizes.items():
                exponent = growth.exponent(growth.short.sizes.get(key, 0), size)
                sizes[key] = round(size * growth.to_usual**exponent) or sizes.get(key, 0)
        return sizes


def gather(model: Original, checks: Checks, progress: Progress, *, beyond: bool = True) -> Workload:
    """The episodes of the user's samples, and then synthetic ones: beside those only if `beyond`.

    Raises `CannotRun` if runs show nothing.
    """
    recorder = Recorder(model, checks, progress)
    episodes = recorder.episodes(beyond=beyond)
    notes = recorder.notes
    for path in dict.fromkeys(recorder.interface.folder.damaged):
        notes.append(f"{path} cannot be read, so inputs were made without it.")
    workload = Workload(episodes, None, notes, recorder.interface)
    results = (step.result for episode in workload.binding for step in episode.steps)
    outputs = (output for result in results for output in result.outputs.values())
    if all(holds_floats(output) and np.isnan(output).all() for output in outputs):
        inputs = "given" if workload.given else "synthetic"
        raise CannotRun(f"it gives nothing but NaN or empty outputs on the {inputs} inputs")
    if not beyond:
        return replace(workload, episodes=workload.binding)
    more, growth = stress(model, recorder.interface, episodes)
    return replace(workload, episodes=episodes + more, growth=growth)
