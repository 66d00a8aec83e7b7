"""The routed Keras model and its layers."""
