"""The rules. Each yields pins: type variables that must stay wide, with the reason."""

from collections.abc import Callable, Iterator

from narrowcast.planning.analysis import Analysis, Pin
from narrowcast.planning.rules import endings, exactness, hazards, inputs, integers, ranges

# Where several pin one type variable, the first gives the reason.
RULES: tuple[Callable[[Analysis], Iterator[Pin]], ...] = (
    exactness.exact_operands,
    exactness.angles,
    exactness.predicted_lengths,
    exactness.predicted_pitches,
    exactness.positions,
    exactness.quantized_products,
    exactness.deliberate_casts,
    hazards.masks,
    hazards.until_division,
    hazards.variances,
    hazards.long_softmaxes,
    hazards.logged_probabilities,
    hazards.loop_accumulators,
    ranges.unrepresentable_tensors,
    ranges.extreme_constants,
    inputs.raw_inputs,
    inputs.first_products,
    inputs.distances,
    inputs.recurrences,
    integers.unfit_integers,
    ranges.measured_ranges,
    endings.ties,
    endings.last_nodes,
    endings.large_outputs,
)
