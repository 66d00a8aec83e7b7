"""Proofs for quantum and no-signaling sources: relaxations over the moments of operators."""
