"""The largest value of an expression of the table, and proved bounds on it."""
