"""The classifiers' tasks and their labeled data."""
