"""P-values for counts in any set of contexts, independent of networks and observables."""
