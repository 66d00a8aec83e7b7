"""Contextuality scenarios, exact tests and n-cycle data. No TensorFlow."""
