"""Turns a floating-point local model into an exact one."""
