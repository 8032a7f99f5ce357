"""LightningModules that train with a sliced distance and choose their own rate."""

import lazy_loader

# Names are imported on first use, so that applying a stored map does not wait for Lightning.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
