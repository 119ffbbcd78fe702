"""Checkpoints whose weights are 8- or 4-bit floats with scales: writing them, and reading them."""
