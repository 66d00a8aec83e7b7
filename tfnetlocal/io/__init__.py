"""Readers and writers of users' files, and the resolution of a command's TARGET."""
