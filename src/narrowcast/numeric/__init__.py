"""Number formats, rounding and the kernels that do it."""
