"""Matplotlib figures from plain data."""
