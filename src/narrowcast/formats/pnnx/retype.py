"""Giving a pnnx model's weights and operands their new types.

pnnx has no casts between operators, so an operand takes the type of its producer. An operator
stays wide when one of its weights does, or when it holds a number that would overflow.
"""

import re

from msgspec.structs import replace

from narrowcast.formats import refuse_other_targets
from narrowcast.formats.pnnx.model import INPUT, OPERAND, ROLE, WEIGHT, PnnxModel, weight_name
from narrowcast.formats.pnnx.values import TYPE_OF_FORMAT, TypedShape
from narrowcast.numeric.formats import Format
from narrowcast.options import Options
from narrowcast.planning.weights import constraints_for, measure_wanted, plan_weights
from narrowcast.reasons import Reason, Why
from narrowcast.results import Decision, Report
from narrowcast.storage.parampair import Line, with_weights
from narrowcast.storage.pieces import Converted

# Also inside expressions, such as `add(@0,mul(@1,-1.0e9))`. Integers are sizes and indices.
FLOAT_LITERAL = re.compile(r"(?<![\w.])\d+(?:\.\d*(?:e[-+]?\d+)?|e[-+]?\d+)", re.ASCII)


def retype(model: PnnxModel, options: Options) -> tuple[PnnxModel, Report]:
    """The new model, and a report that lacks only its files."""
    refuse_other_targets(model.files.param, options, TYPE_OF_FORMAT, TYPE_OF_FORMAT)
    weights = [tensor for _, tensor in model.weights.values()]
    owners = with_weights(model.operators, model.weights.values())
    constraints = constraints_for(model.weights, options.policy, {}, operators=owners)
    plan = plan_weights(
        weights, measure_wanted(weights, constraints, options.progress), constraints
    )
    converted = {p.tensor.name: p for p in plan.pieces if isinstance(p, Converted)}
    of_weights = {model.weights[d.name][0].name: d.cause for d in plan.decisions if not d.converted}
    operands, decisions = dict(model.operands), list(plan.decisions)
    for operator in () if options.policy.weights_only else model.operators:
        for name in operator.outputs:
            source = operands[name].type.format if name in operands else None
            if not source or not (target := options.policy.target_of(source)):
                continue
            reason = constraints.pinned_operators.get(operator.name)
            if not reason and operator.name not in constraints.forced_operators:
                reason = of_weights.get(operator.name) or _overflowing_literal(operator, target)
            after = source if reason else target
            operands[name] = operands[name]._replace(type=TYPE_OF_FORMAT[after])
            decision = Decision("input", operator.name, source.name, after.name, reason)
            if operator.type != INPUT:
                decision.kind, decision.op = "node", operator.type
            decisions.append(decision)
    new = replace(model, operands=operands, converted=converted)
    new = replace(new, operators=[_respelled(line, model, new) for line in model.operators])
    return new, Report("pnnx", None, None, model.files.size, 0, decisions, notes=plan.notes)


def _overflowing_literal(operator: Line, target: Format) -> Reason | None:
    parameters = (item for item in operator.items if not item.startswith((WEIGHT, OPERAND, ROLE)))
    literals = FLOAT_LITERAL.findall(" ".join(parameters)) if target.is_float else []
    too_large = any(float(literal) > target.max for literal in literals)
    return Reason(Why.PARAMETER, target.name) if too_large else None


def _respelled(operator: Line, old: PnnxModel, new: PnnxModel) -> Line:
    # `Tensor.to`, `torch.zeros` and the like name their output's type in a parameter.
    dtypes = {
        old.operands[name].type.torch_name: new.operands[name].type.torch_name
        for name in operator.outputs
        if name in new.operands
    }

    def respell(item: str) -> str:
        key, _, text = item.partition("=")
        if key.startswith(OPERAND):
            return f"{key}={new.operands[key[1:]]}"
        if key.startswith(WEIGHT) and (piece := new.converted.get(weight_name(operator, key))):
            declared = TypedShape(tuple(map(str, piece.tensor.shape)), TYPE_OF_FORMAT[piece.target])
            return f"{key}={declared}"
        return f"{key}={dtypes[text]}" if key == "dtype" and text in dtypes else item

    return operator._replace(items=[respell(item) for item in operator.items])
