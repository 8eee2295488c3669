"""Exact hidden states from any language model, in a fraction of the usual memory."""

import lazy_loader

from hookscope.core.version import __version__ as __version__

# So that `import hookscope` and `--help` do not wait for torch. The names are in __init__.pyi.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
