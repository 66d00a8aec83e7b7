"""Search methods for local models."""
