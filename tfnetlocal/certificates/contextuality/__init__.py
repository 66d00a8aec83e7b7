"""Finds exact certificates about contextuality scenarios."""
