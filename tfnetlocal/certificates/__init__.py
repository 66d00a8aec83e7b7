"""Finds and verifies exact certificates."""
