"""Each layer's share of a model's error, from far fewer runs than there are layers.

A run gives the summed energy (squared error) of the layers that it converts. Layers of one kind
err alike, and so do neighbours, so the logarithms of the energies are taken to be a Gaussian
process over kind and depth, and fitted to those sums.
"""

from collections.abc import Hashable, Sequence

import numpy as np
import numpy.typing as npt

type Vector = npt.NDArray[np.float64]

# Variances of the logarithm: shared by all, by a kind, by neighbours, and a layer's own
SHARED, KIND, NEARBY, OWN = 4, 2, 1.5, 1
REACH = 0.3  # of the model's depth; how far neighbours are alike
NOISE = 0.03  # the variance of a run's logarithm
ITERATIONS = 20
LEAST = 1e-6  # energy; less tells nothing more


class Estimates:
    def __init__(self, kinds: Sequence[Hashable], guess: Vector, total: float) -> None:
        """`guess` is proportional to what the energies may be, and `total` is their sum."""
        numbers = {kind: number for number, kind in enumerate(dict.fromkeys(kinds))}
        labels, depth = np.array([numbers[k] for k in kinds]), np.arange(len(kinds)) / len(kinds)
        self._kinds = labels == np.arange(len(numbers))[:, None]
        self._spans = [np.floor(depth * n) == i for n in (1, 2, 4, 8) for i in range(n)]
        self._prior = SHARED + KIND * (labels[:, None] == labels) + OWN * np.eye(len(kinds))
        self._prior += NEARBY * np.exp(-abs(depth[:, None] - depth) / REACH)
        # A few layers make most of the total, so the typical one has less than its share.
        self._mean = np.log(guess * total / guess.sum()) - 1
        self._runs: list[Vector] = []
        self._seen: list[float] = []
        self.observe(np.ones(len(kinds)), total)

    def observe(self, weights: Vector, energy: float) -> None:
        """A run had this energy, with so much of each layer's own."""
        self._runs.append(weights)
        self._seen.append(np.log(max(energy, LEAST)))
        logs = self._mean
        for _ in range(ITERATIONS):  # damped Gauss-Newton
            parts = np.array(self._runs) * np.exp(logs)
            sums = parts.sum(1)
            slopes = parts / sums[:, None]
            shared = slopes @ self._prior
            gain = np.linalg.solve(shared @ slopes.T + NOISE * np.eye(len(sums)), shared).T
            surprise = self._seen - np.log(sums) + slopes @ (logs - self._mean)
            logs = (logs + self._mean + gain @ surprise) / 2
        self.energies: Vector = np.exp(logs)
        self._covariance = self._prior - gain @ shared

    def best_probe(self, limits: Vector) -> Vector:
        """The layers to run next, to learn most about which energies are below their limits."""
        variances = np.diag(self._covariance)
        distance = np.log(self.energies / limits) / np.sqrt(variances)
        sets = (*self._kinds, distance < 1, distance < 0)
        probes = np.array([span & chosen for span in self._spans for chosen in sets])
        probes = probes[probes.any(1)]
        slopes = probes * self.energies
        slopes /= slopes.sum(1, keepdims=True)
        shared = slopes @ self._covariance
        learned = (shared**2 / variances) @ np.exp(-(distance**2) / 2)
        best: Vector = probes[np.argmax(learned / ((shared * slopes).sum(1) + 3 * NOISE))] * 1.0
        return best
