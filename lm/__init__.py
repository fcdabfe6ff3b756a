"""Language models from n-grams to Transformers: one trainer, one block stack, one scorer."""

import lazy_loader

__version__ = "0.1.0"

# `__init__.pyi` lists the names. Each is imported on first use, so `import lm` needs no jax.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
