"""Decide, verify and repair: the part of a conversion that is the same for every graph format."""

import gc
from collections.abc import Callable
from typing import TYPE_CHECKING

from narrowcast.errors import InputError, UnverifiedError
from narrowcast.ir.graph import Graph
from narrowcast.options import Options
from narrowcast.planning.analysis import Measurer
from narrowcast.results import Verification
from narrowcast.verify.outcome import Outcome, Rewriter, Subject
from narrowcast.verify.workloads.episodes import CannotRun

if TYPE_CHECKING:
    from narrowcast.verify.runner import GraphRunner

WAYS_OUT = "give --inputs, or use --weights-only, or --no-verify for the static rules alone"


def decide(
    graph: Graph,
    options: Options,
    open_runner: Callable[[], GraphRunner],
    rewriter: Rewriter | None = None,
) -> Outcome:
    """Plan by the rules and by runs of the model. The outcome says whether to write the result."""
    rewriter = rewriter or (lambda ranges: Subject(graph, ranges))
    cause = "--no-verify"
    if options.checks.verify:
        from narrowcast.verify.verification import verified  # much code, which only runs need

        try:
            return verified(graph, options, open_runner(), rewriter)
        except CannotRun as error:
            cause = str(error)
        except (MemoryError, RuntimeError) as error:
            if isinstance(error, RuntimeError) and "start new thread" not in str(error):
                raise
            cause = "too little memory to run the model"
        gc.collect()  # what the runs held is needed for writing
        if options.checks.inputs and not options.checks.on_sample:  # else meant for another model
            raise InputError(f"{cause}; check --inputs, or use --weights-only or --no-verify")
    subject = rewriter({})
    planner = subject.planner(options, Measurer())
    verification = Verification(
        "skipped", f"static rules only ({cause})", device=options.policy.device
    )
    outcome = Outcome(
        Subject(graph, {}), planner, planner.plan(), verification, list(subject.notes)
    )
    computes = any(outcome.plan.converts(v) for v in subject.graph.variables if v.kind != "tensor")
    if options.checks.verify and computes:
        message = f"cannot be verified, so nothing was written: {cause}; {WAYS_OUT}"
        return outcome.refused(UnverifiedError(message))
    return outcome.if_it_gains()
