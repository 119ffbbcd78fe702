"""Running a model's segments one after the other, and remembering what need not run again."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from hashlib import blake2b
from pathlib import Path
from typing import Any

import numpy as np
from onnx import helper

from narrowcast.formats.onnx.files.model import OnnxModel
from narrowcast.formats.onnx.runner.process import Process
from narrowcast.formats.onnx.runner.segments import Segment
from narrowcast.formats.onnx.runner.session import Session, hoist_weights
from narrowcast.formats.onnx.runner.weights import KEPT_BYTES, Fed, Weights
from narrowcast.storage.pieces import size_of

KEPT_SESSIONS = 64
KEPT_RESULTS = 96 << 20  # bytes

type Values = dict[str, Any]
type Step = Callable[[Values], Values]  # one segment, ready to run


class Pipeline:
    """A subclass says how a segment runs."""

    def __init__(self, segments: list[Segment], outputs: Sequence[str]) -> None:
        self.segments, self._outputs = segments, set(outputs)
        self._inputs = [[*s.takes, *(v.name for v in s.model.proto.graph.input)] for s in segments]
        self._last_read = {name: at for at, names in enumerate(self._inputs) for name in names}

    def __call__(self, calls: Sequence[tuple[Values, Hashable]]) -> list[Values]:
        """Each segment does all calls before the next one starts. Equal keys mean equal feeds."""
        states = [dict(feeds) for feeds, _ in calls]
        for index, names in enumerate(self._inputs):
            step = None
            for state, (_, key) in zip(states, calls, strict=True):
                if (results := self.recall(index, key)) is None:
                    feeds = {name: state[name] for name in names if name in state}
                    step = step or self.open(index, feeds)
                    self.remember(index, key, results := step(feeds))
                state |= results
                for name in names:
                    if self._last_read[name] == index and name not in self._outputs:
                        state.pop(name, None)
        return states

    def open(self, index: int, feeds: Values) -> Step:
        raise NotImplementedError

    def recall(self, index: int, key: Hashable) -> Values | None:
        return None

    def remember(self, index: int, key: Hashable, results: Values) -> None:
        pass

    def declared(self, index: int, feeds: Values) -> OnnxModel:
        """The segment's model, with inputs for what it takes from the earlier ones."""
        segment = self.segments[index]
        for name in segment.takes:
            code = helper.np_dtype_to_tensor_dtype(feeds[name].dtype)
            segment.model.proto.graph.input.append(helper.make_tensor_value_info(name, code, None))
        segment.takes = []
        return segment.model


class Real(Pipeline):
    """Segments as files, loaded with the runtime's optimizations in the worker process."""

    def __init__(
        self,
        segments: list[Segment],
        outputs: Sequence[str],
        process: Process,
        provider: str | None,
        seconds: float | None,
        *,
        reload: bool,
    ) -> None:
        super().__init__(segments, outputs)
        self.process, self.provider, self.seconds, self.reload = process, provider, seconds, reload

    def open(self, index: int, feeds: Values) -> Step:
        model = self.declared(index, feeds)

        def step(feeds: Values) -> Values:
            if self.reload or self.process.loaded is not model:
                self.process.load(model, self.provider)
            return dict(self.process.ask("run", feeds, seconds=self.seconds))

        return step


class Cache:
    """What the emulations of one model share."""

    def __init__(self, libraries: Sequence[Path]) -> None:
        self.libraries, self.weights = libraries, Weights()
        self.sessions: OrderedDict[Hashable, Session] = OrderedDict()
        self.results: OrderedDict[Hashable, tuple[Values, int]] = OrderedDict()
        self.result_bytes = 0


class Emulated(Pipeline):
    """With `reload`, each call gets a new session, in which random operators start again."""

    def __init__(
        self,
        segments: list[Segment],
        outputs: Sequence[str],
        cache: Cache,
        seconds: float | None,
        *,
        reload: bool,
        probed: bool,
    ) -> None:
        self.cache, self.seconds, self.reload = cache, seconds, reload
        self._fed: list[Fed] = [hoist_weights(segment.model) for segment in segments]
        super().__init__(segments, outputs)
        # Each session has threads. Where reading the weights takes most of the time, none is kept.
        size = sum(size_of(piece) for fed in self._fed for _, piece in fed.values())
        self._kept_sessions = KEPT_SESSIONS if size <= 2 * KEPT_BYTES else 0
        # Those with probes are large, and serve no other plan.
        self._sessions = OrderedDict() if probed else cache.sessions
        self._digests = [blake2b(s.model.proto.SerializeToString()).digest() for s in segments]
        # Results depend on the weights and on all earlier segments too.
        self._chains, chain = [], blake2b()
        for digest, fed in zip(self._digests, self._fed, strict=True):
            chain.update(digest + np.array([id(p) for _, p in fed.values()], np.uint64).tobytes())
            self._chains.append(chain.digest())

    def __call__(self, calls: Sequence[tuple[Values, Hashable]]) -> list[Values]:
        self.cache.weights.keep_only(piece for fed in self._fed for _, piece in fed.values())
        return super().__call__(calls)

    def open(self, index: int, feeds: Values) -> Step:
        sessions, model = self._sessions, self.declared(index, feeds)
        weights = self.cache.weights.lend(self._fed[index])
        if self.reload:
            return lambda x: Session(model, self.cache.libraries).run(x | weights, self.seconds)
        key = self._digests[index], tuple(getattr(x, "dtype", None) for x in feeds.values())
        session = sessions[key] = sessions.get(key) or Session(model, self.cache.libraries)
        sessions.move_to_end(key)
        while len(sessions) > self._kept_sessions:
            sessions.popitem(last=False)
        return lambda x: session.run(x | weights, self.seconds)

    def recall(self, index: int, key: Hashable) -> Values | None:
        if (entry := (self._chains[index], key)) not in self.cache.results:
            return None
        self.cache.results.move_to_end(entry)
        return self.cache.results[entry][0]

    def remember(self, index: int, key: Hashable, results: Mapping[str, Any]) -> None:
        cache, size = self.cache, sum(getattr(x, "nbytes", 0) for x in results.values())
        if key is not None and index < len(self.segments) - 1 and size <= KEPT_RESULTS / 4:
            cache.results[self._chains[index], key] = dict(results), size
            cache.result_bytes += size
            while cache.result_bytes > KEPT_RESULTS:
                cache.result_bytes -= cache.results.popitem(last=False)[1][1]
