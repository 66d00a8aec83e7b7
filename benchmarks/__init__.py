"""Measurements of speed and records. Run them with `make bench`."""
