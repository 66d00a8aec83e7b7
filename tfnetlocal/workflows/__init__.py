"""The public operations and their results."""
