"""Networks, behaviors, the Born rule and the catalog of targets. No TensorFlow."""

from tfnetlocal.networks import catalog

__all__ = ["catalog"]
