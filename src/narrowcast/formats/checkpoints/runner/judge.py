"""How far the outputs of a run in transformers are from the reference's."""

from collections.abc import Sequence

from msgspec.structs import replace

from narrowcast.numeric.encodings import SCALED, Encoding
from narrowcast.options import Checks, Policy
from narrowcast.results import Difference
from narrowcast.verify import measures
from narrowcast.verify.measures import token_divergence
from narrowcast.verify.metrics import Outputs, metrics
from narrowcast.verify.outputs import GRAPH, LOADER, OutputSpec

COARSE_ALLOWANCE = 4  # below 16 bits, an output may err this many times as much as a tensor may
UNSCALED = 4  # times the divergence: without scales, small weights are subnormal in 8 bits


class Judge:
    """Measures outputs as those of ONNX models are. Below 16 bits, the limits are the format's."""

    def __init__(
        self, expected: Sequence[Outputs], vocabulary: int | None, checks: Checks, policy: Policy
    ) -> None:
        self.expected, self.measure, specs = expected, checks.measure, []
        for name, values in expected[0].items():
            spec = OutputSpec(name, ("boxes", "features"), GRAPH)
            if name.endswith("logits"):
                is_tokens = values.ndim == 3 and values.shape[-1] == vocabulary
                spec = OutputSpec(name, ("tokens" if is_tokens else "classes",), LOADER)
            elif name == "waveform":
                spec = OutputSpec(name, ("sound",), LOADER)
            specs.append(spec)
        self.tokens = {spec.name for spec in specs if spec.kinds == ("tokens",)}
        self.kinds = metrics(specs, expected, wide=True)
        plain = (Encoding(t) for t in policy.targets.values() if t.is_float and t.bits == 8)
        self.coarse = SCALED[policy.scaled] if policy.scaled else next(plain, None)
        self.tolerance = checks.tolerance_for(policy.targets.values())
        self.limits: dict[str, float] = {}
        if self.coarse and checks.tolerance is None:
            self.tolerance = other = COARSE_ALLOWANCE * self.coarse.tolerance
            if self.tokens:
                self.tolerance = self.coarse.divergence * (1 if policy.scaled else UNSCALED)
                self.limits = dict.fromkeys(self.kinds.keys() - self.tokens, other)
        self.limits |= checks.tolerances_of(self.kinds)

    def __call__(self, results: Sequence[Outputs]) -> list[Difference]:
        found = []
        for got, expected in zip(results, self.expected, strict=True):
            own = [self._difference(name, got, expected) for name in self.kinds if name in expected]
            if self.measure:
                own = [*(d for d in own if d.problem), measures.own(self.measure, got, expected)]
            found += own
        return measures.worst_by_name(found)

    def miss(self, differences: list[Difference]) -> str:
        """What is past its tolerance, or nothing."""
        for d in sorted(differences, key=lambda d: d.severity, reverse=True):
            if not d.severity <= (limit := d.allowed(self.tolerance)):
                how = d.problem or f"{d.measure} {d.severity:.2g}"
                return f"output {d.name!r} misses the tolerance of {limit:g} ({how})"
        return ""

    def _difference(self, name: str, got: Outputs, expected: Outputs) -> Difference:
        found = self.kinds[name].difference(name, got, expected, 0)
        if self.coarse and name in self.tokens and not found.problem:
            error = token_divergence(got[name], expected[name])
            found = replace(found, error=error, measure="Kullback-Leibler divergence")
        return replace(found, tolerance=self.limits.get(name))
