"""Changes to a float32 graph that leave its function as it is, and make 16 bits safe or cheap."""

from collections.abc import Callable, Mapping
from functools import partial

from narrowcast.devices import DEVICES
from narrowcast.errors import InputError
from narrowcast.formats.onnx.importer.scopes import Description
from narrowcast.formats.onnx.rewrites import contractions, masks, operators, scales, shapes
from narrowcast.formats.onnx.rewrites.draft import Draft
from narrowcast.ir.graph import Graph
from narrowcast.numeric.formats import FLOAT32, HALVES
from narrowcast.options import Policy
from narrowcast.planning.analysis import Range
from narrowcast.verify.outcome import Subject

# The rewrites of one stage change different nodes. The next stage sees what they made.
STAGES: tuple[tuple[Callable[[Draft], None], ...], ...] = (
    (scales.scale,),
    (operators.fuse, operators.replay_rescaling, masks.bring_into_range),
    (shapes.simplify,),
    (contractions.split,),
)


def rewrite(
    description: Description,
    policy: Policy,
    described: dict[Graph, Description],
    ranges: Mapping[str, Range],
) -> Subject:
    """`ranges` is empty if the model was not run. Each graph that is made joins `described`."""
    subject = Subject(description.graph, ranges)
    computes_narrow = DEVICES[policy.device].computes_narrow and not policy.weights_only
    trains = description.model.proto.training_info
    if policy.target_of(FLOAT32) in HALVES and computes_narrow and not trains:
        draft, notes = operators.raise_opset(Draft(description, policy, ranges))
        for stage in STAGES:
            count = len(draft.rewrites)
            for step in stage:
                step(draft)
            draft = draft.finish() if len(draft.rewrites) > count else draft
        subject = _subject(draft, notes, described)
    made = {(rewrite.kind, rewrite.subject) for rewrite in subject.rewrites}
    for wanted in policy.overrides.rewrites:
        if (wanted.kind, wanted.subject) not in made:
            raise InputError(
                f"--plan has the rewrite {wanted.kind!r} at {wanted.subject!r}, which does not "
                "apply here; a plan fits only the graph and the device that it was made for"
            )
    return subject


def _subject(draft: Draft, notes: list[str], described: dict[Graph, Description]) -> Subject:
    def split(parts: Mapping[str, int]) -> Subject:
        contractions.split(changed := draft.next_round(draft.description), parts)
        return _subject(changed.finish(), notes, described)

    parts = partial(contractions.possible_parts, draft)
    described[draft.graph] = draft.description
    return Subject(draft.graph, draft.ranges, tuple(draft.rewrites), notes, parts, split)
