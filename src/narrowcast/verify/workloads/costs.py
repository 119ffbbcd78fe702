"""What a call costs, in multiply-adds and in memory. Budgets use this, and never the clock."""

import math

from narrowcast.errors import InputError
from narrowcast.ir.graph import Graph, Role
from narrowcast.ir.traversal import downstream
from narrowcast.verify.workloads.episodes import Step

BUDGET = 4e10  # for all synthetic episodes of one model: about a second on two cores
LARGEST_VALUE = 1 << 25  # elements of one activation
RECORDED_BYTES = 4 << 30  # of the inputs and outputs for given samples
# The multiply-adds that take as long as:
CALL, NODE, ELEMENT = 2e7, 3e5, 20
WEIGHT_BYTE, INPUT_BYTE, OUTPUT_BYTE = 3, 30, 50


class Costs:
    def __init__(self, graph: Graph) -> None:
        self.overhead = CALL + NODE * len(graph.nodes) + WEIGHT_BYTE * graph.stored_bytes
        made = downstream(graph.inputs, lambda node: True)
        # Token ids are no data, but what they look up grows with them.
        looked_up = (v for node in graph.nodes if node.role is Role.LOOKUP for v in node.outputs)
        self._varying = {value.key for value in (*made, *downstream(looked_up, lambda node: True))}

    def of(self, step: Step) -> float:
        return self.overhead + self._growing(step) + INPUT_BYTE * _input_bytes(step)

    def headroom(self, step: Step, allowance: float) -> float:
        """How many times as large the inputs may be. Attention grows with the square of that."""
        by_work = (allowance - self.overhead) / (self._growing(step) + 1)
        return min(by_work, math.sqrt(LARGEST_VALUE / (max(self._sizes(step), default=0) + 1)))

    def _sizes(self, step: Step) -> list[int]:
        return [size for key, size in step.result.sizes.items() if key in self._varying]

    def _growing(self, step: Step) -> float:
        elements = sum(self._sizes(step))
        return step.result.work + ELEMENT * elements + OUTPUT_BYTE * output_bytes(step)


class Memory:
    """Steps are held until the verdict, so those of the user's samples are limited."""

    size = 0

    def held(self, step: Step) -> Step:
        self.size += _input_bytes(step) + output_bytes(step)
        if self.size > RECORDED_BYTES:
            limit = f"with the model's outputs, they pass the limit of {RECORDED_BYTES >> 30} GiB"
            raise InputError(f"--inputs: {limit}; give fewer or shorter samples")
        return step


def _input_bytes(step: Step) -> int:
    return sum(x.nbytes for name, x in step.feeds.items() if name not in step.fed_back)


def output_bytes(step: Step) -> int:
    return sum(getattr(output, "nbytes", 0) for output in step.result.outputs.values())
