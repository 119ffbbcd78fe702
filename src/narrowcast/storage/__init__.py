"""Tensors as places in files, chunked streaming, and output that appears whole."""
