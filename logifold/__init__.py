"""Turn many imperfect classifiers into one better one.

Names are imported on first use, so that voting on saved outputs never pays for Lightning.
"""

import lazy_loader

__version__ = "0.2.0"

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
