"""SavedModel export and loading, and the TF Serving client."""
