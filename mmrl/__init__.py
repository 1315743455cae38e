"""Reinforcement fine-tuning of vision-language models. `__init__.pyi` lists the whole public API."""

import lazy_loader

__version__ = "0.1.0"
# Each name is imported on first use, so that `import mmrl` is quick and needs no torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
