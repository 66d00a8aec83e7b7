"""Storage of results: atomic writes, strict JSON and versioned run directories."""
