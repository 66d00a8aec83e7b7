"""P-values for locality and for signaling, from finite counts."""
