"""One map for each batch, which brings them all to a common centre, and its report."""

import lazy_loader

# Names are imported on first use, so that applying a stored map does not wait for Lightning.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
