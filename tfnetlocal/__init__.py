"""Can these correlations be explained classically?

The public names are listed in `__init__.pyi`. Each loads on first use, because importing
TensorFlow takes seconds and much of the package does not need it.
"""

import lazy_loader

from tfnetlocal.version import VERSION

__version__ = VERSION
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
