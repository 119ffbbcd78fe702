"""Checkpoints whose weights are 8- or 4-bit floats with scales: writing them, and reading them.

Each function takes one model: the tensors of all its shards, since a weight, its scale and the
weights that it is fused with can lie in different files.
"""

from narrowcast.formats.checkpoints.scaled.config import SIDE_FILES, plain
from narrowcast.formats.checkpoints.scaled.encoding import Encoded
from narrowcast.formats.checkpoints.scaled.layers import KnownLayers
from narrowcast.formats.checkpoints.scaled.layouts import decoded
from narrowcast.formats.checkpoints.scaled.planning import Encoder, encoder

__all__ = ["SIDE_FILES", "Encoded", "Encoder", "KnownLayers", "decoded", "encoder", "plain"]
