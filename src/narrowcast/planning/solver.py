"""Choose formats for the undecided type variables, so that the model moves the fewest bytes.

A node that stays wide costs the bytes that converting it would save, and a value that is read in
another format than it is made in costs a Cast. The cheapest choice is a minimum cut.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from narrowcast.ir.graph import Graph, Role, TypeVariable, Value
from narrowcast.ir.traversal import is_float, touching
from narrowcast.planning.fusions import data_types, kernels
from narrowcast.planning.traffic import Sizes, variable_traffic

UNCUTTABLE = 1 << 80
BROKEN_FUSION = 1 << 60  # more than any traffic


class Net(NamedTuple):
    """Variables that cost something unless they agree."""

    members: tuple[TypeVariable, ...]  # roots
    cost: int
    narrow: bool = False  # they must agree on converting
    stored: TypeVariable | None = None  # a member only once decided: till then it follows the rest


class Solver:
    def __init__(self, graph: Graph, sizes: Sizes) -> None:
        self.graph, self.sizes = graph, sizes
        self._nets = [*self._savings(), *self._added_casts(), *self._own_casts(), *self._fusions()]

    def wide(self, decided: Mapping[TypeVariable, bool]) -> set[TypeVariable]:
        """The undecided roots that should stay wide. In `decided`, True means to convert."""
        return minimum_cut(self._nets, decided)

    def _savings(self) -> Iterator[Net]:
        for variable, moved in variable_traffic(self.graph, self.sizes).items():
            if (saved := moved - moved * variable.target.bits // variable.source.bits) > 0:
                yield Net((variable.root,), saved, narrow=True)

    def _added_casts(self) -> Iterator[Net]:
        for value in self.graph.values():
            if variable := value.variable:
                stored = variable.root if value.tensor else None
                members = tuple(v.root for v in touching(value)[bool(stored) :])
                yield Net(members, self._cast_cost(value, variable), stored=stored)

    def _own_casts(self) -> Iterator[Net]:
        """A Cast of the model's own is dropped once both of its sides have one format."""
        for node in self.graph.nodes:
            if node.role is not Role.CAST or not (node.data and node.outputs):
                continue
            before, after = node.data[0], node.outputs[0]
            ends = tuple(value.variable.root for value in (before, after) if value.variable)
            variable = before.variable or after.variable
            if variable and before.format is after.format:
                yield Net(ends, self._cast_cost(after, variable))
            elif variable and variable.target in (before.format, after.format) and len(ends) == 1:
                yield Net(ends, self._cast_cost(after, variable), narrow=True)

    def _fusions(self) -> Iterator[Net]:
        """No saving is worth a Cast that breaks up a fused kernel."""
        for kernel in kernels(self.graph):
            for nodes in kernel:
                yield Net(tuple(variable.root for variable in data_types(nodes)), BROKEN_FUSION)

    def _cast_cost(self, value: Value, variable: TypeVariable) -> int:
        """Integer tensors are small, so for them it is the number of Casts that counts."""
        if not is_float(value):
            return 1
        elements = max(self.sizes.get(value, value.size), 1)
        return elements * (variable.source.itemsize + variable.target.itemsize)


def minimum_cut(nets: Iterable[Net], decided: Mapping[TypeVariable, bool]) -> set[TypeVariable]:
    """The undecided variables that stay wide, at the least cost. In a tie they convert."""
    network = _Network()
    for members, cost, narrow, stored in nets:
        free, wide = set(), False
        for member in (*members, stored) if stored in decided else members:
            assert member
            if (side := decided.get(member)) is None:
                free.add(member)
            else:
                narrow, wide = narrow or side, wide or not side
        if free and not (narrow and wide):
            network.join(free, cost, narrow, wide)
    return {vertex for vertex in network.source_side() if isinstance(vertex, TypeVariable)}


class _Network:
    """A flow network whose source is the wide side, and whose sink is the narrow one."""

    def __init__(self) -> None:
        self.supply: Counter[object] = Counter()  # from the source; if negative, to the sink
        self.edges: defaultdict[object, dict[object, int]] = defaultdict(dict)  # residual

    def join(self, members: set[TypeVariable], cost: int, narrow: bool, wide: bool) -> None:
        if len(members) == 1:
            self.supply[next(iter(members))] += cost * (wide - narrow)
        elif len(members) == 2 and not (narrow or wide):
            first, second = members
            self._edge(first, second, cost)
            self._edge(second, first, cost)
        else:
            # One Cast serves all readers, so the cost is one edge that every path must cross.
            entry, exit_ = object(), object()
            if narrow:
                self.supply[entry] -= cost
            elif wide:
                self.supply[exit_] += cost
            else:
                self._edge(entry, exit_, cost)
            for member in members:
                if not wide:
                    self._edge(member, entry, UNCUTTABLE)
                if not narrow:
                    self._edge(exit_, member, UNCUTTABLE)

    def _edge(self, tail: object, head: object, capacity: int) -> None:
        self.edges[tail][head] = self.edges[tail].get(head, 0) + capacity
        self.edges[head].setdefault(tail, 0)

    def source_side(self) -> set[object]:
        """What the source still reaches after a maximum flow.

        Nearly every vertex has an edge to the sink, so each supply is drained close to where it is.
        """
        stuck: set[object] = set()
        for start in list(self.supply):
            while self.supply[start] > 0 and start not in stuck:
                parents, room = self._search(start, stuck)
                if room:
                    self._push(parents)
                else:  # no later flow can open a way out of these
                    stuck.update(parents)
        return stuck

    def _search(self, start: object, stuck: set[object]) -> tuple[dict[object, object], int]:
        """A breadth-first tree, grown until its vertices have room for the start's supply."""
        parents: dict[object, object] = {start: None}
        queue, room = [start], 0
        for tail in queue:
            for head, capacity in self.edges[tail].items():
                if capacity and head not in parents and head not in stuck:
                    parents[head] = tail
                    queue.append(head)
                    room += max(-self.supply[head], 0)
            if room >= self.supply[start]:
                break
        return parents, room

    def _push(self, parents: dict[object, object]) -> None:
        """Send as much of the root's supply down the tree as its edges and vertices take."""
        supply, edges, (_, *others) = self.supply, self.edges, parents
        takes: Counter[object] = Counter()
        for vertex in reversed(others):
            parent = parents[vertex]
            takes[vertex] = min(takes[vertex] + max(-supply[vertex], 0), edges[parent][vertex])
            takes[parent] += takes[vertex]
        for vertex in others:
            parent = parents[vertex]
            if (flow := min(takes[vertex], supply[parent])) > 0:
                supply[parent] -= flow
                supply[vertex] += flow
                edges[parent][vertex] -= flow
                edges[vertex][parent] += flow
