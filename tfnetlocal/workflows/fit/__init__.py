"""`fit`, `realize` and `simplify`."""
