"""Turn many imperfect classifiers into one better one.

Names are imported on first use, so that voting on saved outputs never pays for Lightning.
"""

import lazy_loader

from logifold import moved as moved

__version__ = "0.1.0"

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
