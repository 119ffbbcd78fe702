"""The public functions on files: check the arguments, then dispatch on the format."""
