"""How a society grows: the operations that make and choose members, and the loop that automates them."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
