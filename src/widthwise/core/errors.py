"""The library's exceptions, and the messages for unsupported layers."""

#: Layers that other libraries have, each with the cause and the remedy.
UNSUPPORTED_LAYERS = {
    "MaxPool": (
        "MaxPool has no closed infinite-width kernel. Use AvgPool, or a Conv with a stride. For a "
        "JAX model with max pooling, use ww.estimate_kernel."
    ),
    "Softmax": (
        "Softmax couples all units, so it has no infinite-width kernel. To classify, end the "
        "network with Dense and regress on one-hot targets, or use NetworkClassifier from "
        "widthwise.sklearn, which gives probabilities."
    ),
    "Sigmoid": "There is no Sigmoid layer. Use Activation(jax.nn.sigmoid).",
    "BatchNorm": "BatchNorm couples the inputs of a batch, and has no kernel here. Use LayerNorm.",
    "Attention": "There is no Attention layer. Use SelfAttention.",
    "LSTM": "An LSTM's gated state is not Gaussian, so it has no kernel rule. Use RNN.",
    "GRU": "A GRU's gated state is not Gaussian, so it has no kernel rule. Use RNN.",
}


class WidthwiseError(ValueError):
    """Raised for invalid input, unreadable files and work that exceeds a resource limit.

    It is a `ValueError`. The message states what was given, what was expected and the remedy.

    Examples:
        >>> try:
        ...     ww.Dense(weight_var=-1)
        ... except ww.WidthwiseError as error:
        ...     print(error)
        weight_var must not be negative; got -1.
    """


class UnsupportedLayerError(WidthwiseError, AttributeError):
    """Raised for names such as `ww.Softmax`. As an `AttributeError`, it makes `hasattr` False."""
