"""Errors, precision, exact numbers, tables, threads, storage and the result base class."""
