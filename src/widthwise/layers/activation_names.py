"""Activations from the forms in which users give them: names, classes, layers and functions."""

from collections.abc import Callable

from jaxtyping import Array

from widthwise.core import validation
from widthwise.core.errors import UNSUPPORTED_LAYERS, WidthwiseError
from widthwise.layers import activation_families, activations
from widthwise.layers.base import Layer

ActivationLike = str | Layer | type[Layer] | Callable[[Array], Array]

ACTIVATIONS: dict[str, Callable[[], Layer]] = {
    "relu": activations.ReLU,
    "leakyrelu": activations.LeakyReLU,
    "abs": activations.Abs,
    "erf": activations.Erf,
    "gelu": activations.GELU,
    "tanh": activations.Tanh,
    "sin": activations.Sin,
    "square": activations.Square,
    "step": lambda: activations.ThresholdPower(0),
    "requ": lambda: activations.ThresholdPower(2),
    "identity": activations.Identity,
    "cos": activation_families.Cos,
    "exp": activation_families.Exp,
    "gabor": activation_families.Gabor,
    "gaussian": activation_families.Gaussian,
    "rbf": activation_families.RBF,
    "sign": activation_families.Sign,
}


def create_activation(activation: ActivationLike) -> Layer:
    """Return the layer for a user's `activation` argument."""
    if isinstance(activation, Layer):
        return activation
    if activation in (activations.ThresholdPower, "thresholdpower"):
        raise WidthwiseError("ThresholdPower needs its order: pass ThresholdPower(2), for example.")
    if isinstance(activation, type) and issubclass(activation, Layer):
        return activation()
    if callable(activation):
        return activations.Activation(activation)  # type: ignore[arg-type]
    name = activation.lower().replace("_", "") if isinstance(activation, str) else activation
    if isinstance(name, str) and (cause := UNSUPPORTED_LAYERS.get(name.capitalize())):
        raise WidthwiseError(f"activation must be one of {', '.join(ACTIVATIONS)}. {cause}")
    return ACTIVATIONS[validation.validate_choice("activation", name, ACTIVATIONS)]()
