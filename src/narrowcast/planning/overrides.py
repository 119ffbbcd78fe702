"""The user's say on single nodes and tensors, resolved in one order for every file format.

1. What the file format or the device does not allow stays as it is.
2. `--keep` and `--keep-op` come next.
3. Then `--force`.
4. `--plan`, or else the rules, decide the rest.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from narrowcast.errors import InputError
from narrowcast.ir.graph import Graph, TypeVariable, Value
from narrowcast.ir.traversal import touching, with_weights
from narrowcast.numeric.formats import BY_NAME
from narrowcast.options import Overrides, matching
from narrowcast.planning.plan import Choice, Choices
from narrowcast.reasons import Reason, Why
from narrowcast.results import Decision

type Pins = dict[TypeVariable, Reason]  # by root


class Resolved(NamedTuple):
    pins: Pins
    forced: set[TypeVariable]

    def over(self, rules: Mapping[TypeVariable, Reason]) -> Pins:
        """All pins, once the rules have given theirs."""
        return {v: reason for v, reason in rules.items() if v not in self.forced} | self.pins


def resolve(graph: Graph, overrides: Overrides, limits: Mapping[TypeVariable, Reason]) -> Resolved:
    """`limits` are the pins that not even the user can lift."""
    pins = dict.fromkeys(_named(graph, overrides.keep, "--keep"), Reason(Why.KEEP))
    pins |= dict.fromkeys(_of_operators(graph, overrides.keep_op), Reason(Why.KEEP_OP))
    pins |= limits
    return Resolved(pins, set(_named(graph, overrides.force, "--force")) - pins.keys())


def _named(graph: Graph, globs: tuple[str, ...], option: str) -> Iterator[TypeVariable]:
    if not globs:
        return
    # A repeated name gets a number behind it, which a glob need not spell out.
    labels = {node: {node.name, node.name.rpartition("#")[0] or node.name} for node in graph.nodes}
    aliases = {value: {value.name, *(value.holder or ())[:1]} for value in graph.values()}
    names = matching(globs, set().union(*labels.values(), *aliases.values()), option)
    yield from with_weights(node for node in graph.nodes if labels[node] & names)
    yield from _around(value for value in aliases if aliases[value] & names)


def _of_operators(graph: Graph, globs: tuple[str, ...]) -> Iterator[TypeVariable]:
    """Operators match in any letter case, and with a domain in front as in `com.microsoft.X`."""
    if not globs:
        return
    holders = {value: value.holder[1].lower() for value in graph.stored if value.holder}
    known = {*holders.values(), *(node.op.lower() for node in graph.nodes)}
    dotted = any("." in op for op in known)  # as pnnx's are
    spelled = (glob.lower() if dotted else re.split(r"\.|::", glob.lower())[-1] for glob in globs)
    ops = matching(spelled, known, "--keep-op")
    yield from with_weights(node for node in graph.nodes if node.op.lower() in ops)
    yield from _around(value for value in holders if holders[value] in ops)


def _around(values: Iterable[Value]) -> Iterator[TypeVariable]:
    return (variable.root for value in values for variable in touching(value))


def replayed(
    graph: Graph, decisions: Iterable[Decision], limits: Mapping[TypeVariable, Reason]
) -> tuple[Choices, set[TypeVariable]]:
    """What a plan chose, and what it had forced. It must decide exactly this graph's variables."""
    planned = {(d.kind, d.name, d.variable): d for d in decisions}
    choices: dict[TypeVariable, Choice] = {}
    forced = set()
    advice = "a plan fits only the graph that it was made for"
    for variable in graph.variables:
        name, source, root = variable.name, variable.source, variable.root
        decision = planned.pop((variable.kind, name, variable.parameter), None)
        if decision is None or decision.before != source.name:
            raise InputError(f"--plan has no {source} {variable.kind} {name!r}; {advice}")
        spelled = decision.after.lower()
        allowed = {encoding.name: encoding for encoding in variable.encodings}
        after = allowed.get(BY_NAME[spelled].name if spelled in BY_NAME else spelled)
        if after is None:
            names = " or ".join(reversed(allowed))
            raise InputError(f"--plan makes {name!r} {decision.after}; choose {names}")
        if after != variable.encodings[0]:
            choices.setdefault(root, Choice(after, decision.cause or Reason(Why.PLAN, "--plan")))
        if after == variable.encodings[-1]:
            continue
        if root in limits:
            raise InputError(
                f"--plan converts {name!r}, which cannot be: {limits[root]}; "
                "edit the plan, or leave it out"
            )
        if decision.cause == Reason(Why.FORCE):
            forced.add(root)
    for kind, name, _ in planned:
        raise InputError(f"--plan names the {kind} {name!r}, which the model lacks; {advice}")
    return choices, forced
