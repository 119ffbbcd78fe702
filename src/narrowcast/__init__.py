"""Move ML models and tensors to lower precision, and show that the result is still right."""
