"""Quantum models of a network, for the same search as local ones."""
