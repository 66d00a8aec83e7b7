"""The search for the model that optimizes an objective."""
