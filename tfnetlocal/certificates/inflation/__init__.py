"""Inflation with squares: certificates of nonlocality, witnesses and bounds on networks."""
