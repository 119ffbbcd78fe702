"""Which value gets which type, and why. Knows no file format."""
