"""Linear logical graphs, their fuzzy and quantum kin, and logifolds.

These are sections 2 and 3 of Jung and Lau, "A logifold structure on measure spaces" (arXiv 2405.05492),
and the numbers in the docstrings are that paper's. Names are imported on first use.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
