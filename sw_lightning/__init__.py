"""Sliced-Wasserstein training for PyTorch Lightning."""

import lazy_loader

__version__ = "0.5.0"

# The names are listed in __init__.pyi, and imported on first use, so that the command's help does not wait for torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
