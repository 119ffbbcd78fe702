"""Changes to a float32 graph that leave its function as it is, and make 16 bits safe or cheap."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import NamedTuple

from narrowcast.devices import DEVICES
from narrowcast.errors import InputError
from narrowcast.formats.onnx.files.model import OnnxModel
from narrowcast.formats.onnx.files.opset import raised
from narrowcast.formats.onnx.importer.scopes import Description
from narrowcast.formats.onnx.rewrites import contractions, masks, norms, operators, scales, shapes
from narrowcast.formats.onnx.rewrites.draft import Draft
from narrowcast.numeric.formats import FLOAT32, HALVES
from narrowcast.options import Policy
from narrowcast.planning.analysis import Range
from narrowcast.results import Rewrite

# The rewrites of one stage change different nodes. The next stage sees what they made.
STAGES: tuple[tuple[Callable[[Draft], None], ...], ...] = (
    (scales.scale,),
    (operators.fuse, norms.replay_rescaling, masks.bring_into_range),
    (shapes.simplify,),
    (contractions.split,),
)
OPSET = "opset"


class Rewritten(NamedTuple):
    description: Description  # the given one, if nothing changed
    rewrites: tuple[Rewrite, ...]
    ranges: Mapping[str, Range]  # by `Value.key`
    notes: list[str]


def rewrite(description: Description, policy: Policy, ranges: Mapping[str, Range]) -> Rewritten:
    """`ranges` is empty if the model was not run."""
    rewrites: list[Rewrite] = []
    notes: list[str] = []
    if _applies(description.model, policy):
        draft, notes = _at_better_opset(Draft(description, policy, ranges), rewrites)
        for stage in STAGES:
            for step in stage:
                step(draft)
            rewrites += draft.rewrites
            if draft.rewrites:
                draft = draft.followed_by(draft.finish())
        if rewrites:
            description, ranges = draft.description, draft.ranges
    made = {(rewrite.kind, rewrite.subject) for rewrite in rewrites}
    for wanted in policy.overrides.rewrites:
        if (wanted.kind, wanted.subject) not in made:
            raise InputError(
                f"--plan has the rewrite {wanted.kind!r} at {wanted.subject!r}, which does not "
                "apply here; a plan fits only the graph and the device that it was made for"
            )
    return Rewritten(description, tuple(rewrites), ranges, notes)


def possible_splits(made: Rewritten, policy: Policy) -> Mapping[str, int]:
    if not _applies(made.description.model, policy):
        return {}
    return contractions.possible_parts(Draft(made.description, policy, made.ranges))


def with_splits(made: Rewritten, policy: Policy, parts: Mapping[str, int]) -> Rewritten:
    """The search asks for these after all other rewrites."""
    contractions.split(draft := Draft(made.description, policy, made.ranges), parts)
    after = draft.followed_by(draft.finish())
    return Rewritten(after.description, (*made.rewrites, *draft.rewrites), after.ranges, made.notes)


def _applies(model: OnnxModel, policy: Policy) -> bool:
    return (
        policy.target_of(FLOAT32) in HALVES
        and DEVICES[policy.device].computes_narrow
        and not (policy.weights_only or model.proto.training_info)
    )


def _at_better_opset(draft: Draft, rewrites: list[Rewrite]) -> tuple[Draft, list[str]]:
    """Raise the opset as far as --opset allows and a fused operator needs, or say what would."""
    waiting = Counter(
        found.op
        for found in operators.candidates(draft)
        if draft.opset(found.nodes[0]) < operators.FIRST_OPSETS[found.op]
    )
    needed = sorted({operators.FIRST_OPSETS[op] for op in waiting}, reverse=True)
    limit = draft.policy.opset or 0
    if draft.replays:
        recorded = draft.recorded(OPSET, "")
        limit = int(recorded.figure or 0) if recorded else 0
    notes = []
    if later := [op for op in waiting if operators.FIRST_OPSETS[op] > limit and not draft.replays]:
        fused = ", ".join(f"{op} ({waiting[op]})" for op in later)
        notes.append(f"With --opset {needed[0]}, single operators could replace patterns: {fused}.")
    for opset in (opset for opset in needed if opset <= limit):
        try:
            model = raised(draft.description.model, opset, draft.device)
        except ValueError as cause:
            notes.append(f"The opset could not be raised to {opset}: {cause}.")
        else:
            rewrites.append(Rewrite(OPSET, "", opset))
            return draft.followed_by(model), [
                f"The opset went up to {opset}, for fused operators.",
                *notes,
            ]
    return draft, notes
