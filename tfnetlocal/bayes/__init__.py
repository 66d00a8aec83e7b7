"""Classifiers of contextuality and their uncertainty."""
