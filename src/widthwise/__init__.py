"""Predict what a neural network will output without training it.

Names load on first use, so that the command line starts without JAX.
"""

from typing import Any as _Any

import lazy_loader

from widthwise.core import errors as _errors

_load_attribute, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> _Any:
    if name in _errors.UNSUPPORTED_LAYERS and name not in __all__:
        raise _errors.UnsupportedLayerError(_errors.UNSUPPORTED_LAYERS[name])
    return _load_attribute(name)
