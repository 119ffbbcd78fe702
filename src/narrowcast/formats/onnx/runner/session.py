"""Running an emulation in onnxruntime, in this process. Weights are fed, so none is copied."""

import re
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
from onnx import GraphProto, TensorProto, helper

from narrowcast.devices import CPU
from narrowcast.errors import InputError
from narrowcast.formats.onnx.files.model import MARKER, OnnxModel, inline, nested
from narrowcast.formats.onnx.runner.weights import Fed, is_feedable, values_of
from narrowcast.numeric.threads import core_count
from narrowcast.verify.workloads.episodes import CannotRun, Endless

SILENT = 4  # onnxruntime's log level for fatal errors only
MOST_THREADS = 8  # each session has its own, and a model has a session for each segment
EXACT_GROWTH = 1  # of an arena; its default is to double
NO_MEMORY = re.compile(
    "bad_alloc|Failed to allocate|Cannot allocate|pthread_create|start new thread|^MemoryError"
)
NOISE = re.compile(r"\[ONNXRuntimeError\] : \d+ : \w+ : |/\S+\.(?:cc|h):\d+ .*?\)(?: const)? ")


def failure(message: str) -> Exception:
    """What to raise for one of onnxruntime's errors, which have no common base."""
    if NO_MEMORY.search(message):
        return MemoryError()
    advice = " (--custom-ops loads its library)" * ("is not a registered function/op" in message)
    return CannotRun(" ".join(NOISE.sub("", message).replace(MARKER, "#").split())[:400] + advice)


def checked_libraries(paths: Sequence[Path]) -> list[Path]:
    """As absolute paths, since the system looks for a bare name in other places."""
    for path in paths:
        try:
            ort.SessionOptions().register_custom_ops_library(str(path.absolute()))
        except Exception as error:
            cause = failure(str(error))
            raise InputError(
                f"{path}: not a library of custom operators that loads here: {cause}; "
                "build it for this onnxruntime"
            ) from error
    return [path.absolute() for path in paths]


def _thread_count() -> int:
    """Each thread reserves 70 MiB of addresses, which a limit on those cannot spare."""
    if sys.platform != "win32":
        import resource

        if resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY:
            return 1
    return min(core_count(), MOST_THREADS)


@cache
def _share_one_arena() -> None:
    """Otherwise each session would hold on to the most memory that it ever needed."""
    memory = ort.OrtMemoryInfo(
        "Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT
    )
    with suppress(Exception):  # the calling program has registered one already
        ort.create_and_register_allocator(memory, ort.OrtArenaCfg(0, EXACT_GROWTH, -1, -1))


def release_memory() -> None:
    """The shared arena outlives its sessions, and shrinks only at the end of a run."""
    ends = [helper.make_tensor_value_info(name, TensorProto.FLOAT, []) for name in "xy"]
    graph = helper.make_graph([helper.make_node("Neg", ["x"], ["y"])], "g", ends[:1], ends[1:])
    proto = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 13)])
    with suppress(MemoryError):
        Session(OnnxModel(proto), ()).run({"x": np.zeros((), np.float32)}, shrink=True)


class Session:
    """Nothing is optimized, as that may drop the Casts that an emulation depends on."""

    def __init__(self, model: OnnxModel, libraries: Sequence[Path]) -> None:
        settings = ort.SessionOptions()
        settings.log_severity_level = SILENT
        # Planning to reuse buffers takes quadratic time, and the arena reuses them anyway.
        settings.enable_mem_pattern = settings.enable_mem_reuse = False
        settings.intra_op_num_threads = _thread_count()
        settings.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        # In the order as listed, a value is measured and freed soon after it is made.
        settings.execution_order = ort.ExecutionOrder.PRIORITY_BASED
        settings.add_session_config_entry("session.use_env_allocators", "1")
        # Idle threads otherwise spin on cores that the plain run could use.
        settings.add_session_config_entry("session.intra_op.spin_duration_us", "30")
        settings.add_session_config_entry("session.force_spinning_stop", "1")
        ort.set_default_logger_severity(SILENT)
        _share_one_arena()
        try:
            for library in libraries:
                settings.register_custom_ops_library(str(library))
            self._session = ort.InferenceSession(
                model.proto.SerializeToString(), settings, [CPU.provider], enable_fallback=0
            )
        except Exception as error:
            raise failure(str(error) or type(error).__name__) from error
        self._outputs = [output.name for output in self._session.get_outputs()]

    def run(
        self, feeds: Mapping[str, Any], seconds: float | None = None, *, shrink: bool = False
    ) -> dict[str, Any]:
        """A loop may never end, so a run with `seconds` stops then, or on Ctrl-C."""
        control = ort.RunOptions()
        control.log_severity_level = SILENT
        if shrink:
            control.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
        run = partial(self._session.run, self._outputs, dict(feeds), control)
        with ThreadPoolExecutor(1) as thread:
            try:
                results = run() if seconds is None else thread.submit(run).result(seconds)
            except TimeoutError:
                raise Endless(f"no result after {seconds:.0f} s") from None
            except Exception as error:
                raise failure(str(error) or type(error).__name__) from error
            finally:
                control.terminate = True
        return dict(zip(self._outputs, results, strict=True))


def hoist_weights(model: OnnxModel) -> Fed:
    """Turn the model's large tensors into inputs, and fill in those that cannot be."""
    main, fed = model.proto.graph, {}
    listed, outputs = ({value.name for value in side} for side in (main.input, main.output))

    def hoist(tensor: TensorProto, name: str) -> bool:
        piece = model.payload(tensor)
        if piece is None or name in outputs or not is_feedable(tensor, piece):
            return False
        fed[name] = TensorProto(data_type=tensor.data_type, dims=tensor.dims), piece
        if name not in listed:
            main.input.append(helper.make_tensor_value_info(name, tensor.data_type, tensor.dims))
        return True

    for graph in list(nested(main)):
        assert isinstance(graph, GraphProto)
        for node in graph.node:
            name = f"{MARKER}{len(fed)}"
            if node.op_type == "Constant" and node.attribute and hoist(node.attribute[0].t, name):
                node.CopyFrom(helper.make_node("Identity", [name], node.output))
        for index in reversed(range(len(graph.initializer))):
            own = graph.initializer[index].name
            name = own if graph is main else f"{MARKER}{len(fed)}"
            if hoist(graph.initializer[index], name):
                del graph.initializer[index]
                if graph is not main:
                    graph.node.insert(0, helper.make_node("Identity", [name], [own]))
    for tensor, piece in model.placeholders():
        inline(tensor, values_of(tensor, piece).tobytes())
    return fed
