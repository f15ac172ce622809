"""Converting networks to and from plain dictionaries, for files and the command line."""

import inspect
from collections.abc import Mapping
from dataclasses import MISSING, fields
from typing import Any

from widthwise.core import validation
from widthwise.core.errors import UNSUPPORTED_LAYERS, WidthwiseError
from widthwise.layers import (
    activation_families,
    activations,
    attention,
    branches,
    containers,
    convolution,
    dense,
    embeddings,
    network,
    pooling,
    recurrent,
    shared_weights,
)
from widthwise.layers.base import Layer
from widthwise.layers.convolution import ChannelsLast, Flatten
from widthwise.layers.inputs import Shape, looks_channels_first
from widthwise.layers.network import Sequential

#: One JSON object for each layer: its class name under "layer", and its arguments.
Description = list[dict[str, Any]]

_MODULES = (
    activation_families,
    activations,
    attention,
    branches,
    containers,
    convolution,
    dense,
    embeddings,
    network,
    pooling,
    recurrent,
    shared_weights,
)
_BASE_CLASS_NAMES = ("Activation", "Chain", "GlobalPool", "WindowPool")
#: The layers that their arguments determine. A new class in these modules is found by itself.
_LAYER_CLASSES: dict[str, type[Layer]] = {
    name: value
    for module in _MODULES
    for name, value in vars(module).items()
    if isinstance(value, type) and issubclass(value, Layer) and not inspect.isabstract(value)
    if not name.startswith("_") and name not in _BASE_CLASS_NAMES
}


def from_description(layers: Description | None) -> Sequential:
    """Create a network from plain dictionaries.

    Args:
        layers: One dictionary for each layer, with its class name under "layer" and its arguments
            under their names. A container has its own list under "layers".

    Returns:
        The network.

    Raises:
        WidthwiseError: A layer or an argument is unknown or invalid.

    Examples:
        >>> ww.from_description([{"layer": "Dense", "weight_var": 2.0}]).readout.weight_var
        2.0
    """
    return Sequential(*_parse_layers(layers, 0))


def describe(net: Sequential) -> Description:
    """Convert a network to plain dictionaries.

    Args:
        net: A network of the library's layers.

    Returns:
        The list from which `from_description` creates an equal network.

    Raises:
        WidthwiseError: The network has a custom layer or activation.

    Examples:
        >>> ww.describe(ww.mlp())[1]
        {'layer': 'ReLU'}
    """
    return [_describe_layer(layer) for layer in network.validate_network(net).layers]


def declare_layout(net: Sequential, shape: Shape) -> Sequential:
    """Return `net`, with a first layer if it needs one to read stored inputs of this shape."""
    first, has_flatten = net.layers[0], any(isinstance(layer, Flatten) for layer in net.layers)
    if len(shape) == 1 and has_flatten and not isinstance(first, Flatten):
        return Sequential(Flatten(), net)
    if looks_channels_first(shape) and not isinstance(first, ChannelsLast | Flatten):
        return Sequential(ChannelsLast(), net)
    return net


def remove_layout(layers: Description | None) -> Description | None:
    """Return a description without a first layer that only arranges the inputs."""
    return layers[1:] if layers and layers[0]["layer"] in ("Flatten", "ChannelsLast") else layers


def _parse_layers(layers: object, nesting: int) -> list[Layer]:
    if nesting > containers.MAX_NESTING:
        raise WidthwiseError(f"Layers nest at most {containers.MAX_NESTING} deep.")
    if not isinstance(layers, list) or not all(isinstance(entry, Mapping) for entry in layers):
        raise WidthwiseError('Expected a list of layers, each like {"layer": "Dense", ...}.')
    return [_parse_layer(dict(entry), nesting) for entry in layers]


def _parse_layer(arguments: dict[str, Any], nesting: int) -> Layer:
    name = arguments.pop("layer", None)
    if isinstance(name, str) and name in UNSUPPORTED_LAYERS:
        raise WidthwiseError(UNSUPPORTED_LAYERS[name])
    validation.validate_choice("layer", name, _LAYER_CLASSES)
    inner = _parse_layers(arguments.pop("layers"), nesting + 1) if "layers" in arguments else []
    if isinstance(activation := arguments.get("activation"), Mapping):
        (arguments["activation"],) = _parse_layers([activation], nesting + 1)
    try:
        return _LAYER_CLASSES[name](*inner, **arguments)
    except TypeError as error:
        raise WidthwiseError(f"Layer {name} cannot take {arguments}: {error}") from None


def _describe_layer(layer: Layer) -> dict[str, Any]:
    name = type(layer).__name__
    if _LAYER_CLASSES.get(name) is not type(layer):
        raise WidthwiseError(f"{name} contains custom code, which a description cannot store.")
    values = {
        field.name: getattr(layer, field.name)
        for field in fields(layer)
        if getattr(layer, field.name) != field.metadata.get("omit_value", MISSING)
    }
    if "activation" in values:
        values["activation"] = _describe_layer(values["activation"])
    if "window" in values:
        values |= vars(values["window"])
    if "layers" in values:
        values["layers"] = [_describe_layer(inner) for inner in values["layers"]]
    parameters = {"layers", *inspect.signature(type(layer).__init__).parameters}
    return {"layer": name} | {key: value for key, value in values.items() if key in parameters}
