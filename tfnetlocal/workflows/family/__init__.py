"""`sweep`, `bracket` and `explore`, over parametrized families of targets.

The commands share a `ParameterFamily`, a `PointStore`, a `PointExecutor` and `bisect_threshold`.
They differ in how a point is evaluated (a fit, an exact check or a proof), and in which point
they select next.
"""
