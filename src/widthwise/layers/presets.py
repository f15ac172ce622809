"""Common architectures."""

from collections.abc import Callable, Sequence
from functools import partial

from widthwise.core import validation
from widthwise.core.errors import WidthwiseError
from widthwise.layers import activations
from widthwise.layers.activation_names import ActivationLike, create_activation
from widthwise.layers.attention import GraphAggregate, SelfAttention
from widthwise.layers.base import Layer, validate_hyperparameter
from widthwise.layers.branches import Sum
from widthwise.layers.containers import MAX_LAYERS, Residual
from widthwise.layers.convolution import Conv, Flatten, LocallyConnected
from widthwise.layers.dense import Dense, LayerNorm
from widthwise.layers.embeddings import Embedding, PositionalEmbedding
from widthwise.layers.network import Sequential
from widthwise.layers.pooling import AvgPool, GlobalAvgPool
from widthwise.layers.recurrent import RNN, LastStep
from widthwise.layers.shared_weights import NeuralODE, ResNet


def _create_readout(weight_var: float, bias_var: float, readout_var: float | None) -> Dense:
    if readout_var is not None:
        weight_var = validate_hyperparameter("readout_var", readout_var)
    return Dense(weight_var=weight_var, bias_var=bias_var)


def _validate_depth(depth: int) -> int:
    return validation.validate_integer("depth", depth, minimum=0, maximum=MAX_LAYERS // 2 - 1)


def mlp(
    depth: int = 1,
    activation: ActivationLike = "relu",
    *,
    weight_var: float = 2.0,
    bias_var: float = 0.1,
    readout_var: float | None = None,
) -> Sequential:
    """Create a multilayer perceptron.

    Args:
        depth: The number of hidden layers. Default: 1.
        activation: A layer, a layer's class, an elementwise function, or one of the names "relu",
            "leakyrelu", "abs", "erf", "gelu", "tanh", "sin", "square", "step", "requ", "identity",
            "cos", "exp", "gabor", "gaussian", "rbf" and "sign". Default: "relu".
        weight_var: The variance of a hidden weight, times the fan-in. Default: 2.
        bias_var: The variance of every bias. Default: 0.1.
        readout_var: The same as `weight_var`, for the readout. Default: `weight_var`.

    Returns:
        `depth` pairs of `Dense` and the activation, and a `Dense` readout.

    Raises:
        WidthwiseError: The activation is unknown, or an argument is out of range.

    Examples:
        >>> [type(layer).__name__ for layer in ww.mlp(2, "erf").layers]
        ['Dense', 'Erf', 'Dense', 'Erf', 'Dense']
    """
    hidden = (Dense(weight_var=weight_var, bias_var=bias_var), create_activation(activation))
    readout = _create_readout(weight_var, bias_var, readout_var)
    return Sequential(*hidden * _validate_depth(depth), readout)


def cnn(
    depth: int = 3,
    activation: ActivationLike = "relu",
    *,
    size: Sequence[int] = (3, 3),
    padding: str = "same",
    pooled: bool = False,
    local: bool = False,
    weight_var: float = 2.0,
    bias_var: float = 0.1,
    readout_var: float | None = None,
) -> Sequential:
    """Create a convolutional network for inputs of shape (n, *positions, channels).

    Args:
        depth: The number of convolutions. Default: 3.
        activation: As for `mlp`. Default: "relu".
        size: The filter's size in positions, for each spatial axis. Default: (3, 3).
        padding: "valid", "same" or "circular". Default: "same".
        pooled: Whether the readout gets the average over positions, or else all. Default: False.
        local: Whether to use locally connected layers, which share no weights. Default: False.
        weight_var: The variance of a hidden weight, times the fan-in. Default: 2.
        bias_var: The variance of every bias. Default: 0.1.
        readout_var: The same as `weight_var`, for the readout. Default: `weight_var`.

    Returns:
        The convolutions with their activations, `GlobalAvgPool` or `Flatten`, and the readout.

    Raises:
        WidthwiseError: The activation is unknown, or an argument is out of range.

    Examples:
        >>> [type(layer).__name__ for layer in ww.cnn(1, pooled=True).layers]
        ['Conv', 'ReLU', 'GlobalAvgPool', 'Dense']
    """
    layer_class: type[Conv] = LocallyConnected if local else Conv
    layer = layer_class(size, padding=padding, weight_var=weight_var, bias_var=bias_var)
    hidden = (layer, create_activation(activation)) * _validate_depth(depth)
    readout = _create_readout(weight_var, bias_var, readout_var)
    return Sequential(*hidden, GlobalAvgPool() if pooled else Flatten(), readout)


def paper_cnn(
    *, weight_var: float = 2.0, bias_var: float = 1.0, readout_var: float | None = None
) -> Sequential:
    """Create the CIFAR-10 network of the finite-width paper.

    Args:
        weight_var: The variance of a hidden weight, times the fan-in. Default: 2.
        bias_var: The variance of every bias. Default: 1.
        readout_var: The same as `weight_var`, for the readout. Default: `weight_var`.

    Returns:
        Six unpadded 5 × 5 convolutions, a dense layer with 25 units for each channel, and the
        readout. The activation is ReLU.

    Examples:
        >>> ww.paper_cnn().depth
        7
    """
    convolutions = cnn(6, size=(5, 5), padding="valid", weight_var=weight_var, bias_var=bias_var)
    hidden = Dense(weight_var=weight_var, bias_var=bias_var, width_factor=25)
    readout = _create_readout(weight_var, bias_var, readout_var)
    return Sequential(*convolutions.layers[:-1], hidden, activations.ReLU(), readout)


def myrtle(
    depth: int = 5,
    activation: ActivationLike = "relu",
    *,
    weight_var: float = 2.0,
    bias_var: float = 0.0,
    readout_var: float | None = None,
) -> Sequential:
    """Create a Myrtle network, as in Shankar et al. (2020).

    Args:
        depth: 5, 7 or 10, counting the readout. Default: 5.
        activation: As for `mlp`. Default: "relu".
        weight_var: The variance of a hidden weight, times the fan-in. Default: 2.
        bias_var: The variance of every bias. Default: 0.
        readout_var: The same as `weight_var`, for the readout. Default: `weight_var`.

    Returns:
        Three groups of 3 × 3 convolutions with 2 × 2 average pools between them, a global average
        pool, and the readout.

    Raises:
        WidthwiseError: `depth` is not 5, 7 or 10.

    Examples:
        >>> ww.myrtle(5).depth
        4
    """
    group_sizes = {5: (2, 1, 1), 7: (2, 2, 2), 10: (3, 3, 3)}.get(_validate_depth(depth))
    if group_sizes is None:
        raise WidthwiseError(f"Myrtle networks have depth 5, 7 or 10; got {depth}.")
    layer = Conv((3, 3), padding="same", weight_var=weight_var, bias_var=bias_var)
    first, second, third = ((layer, create_activation(activation)) * n for n in group_sizes)
    pool, readout = AvgPool((2, 2)), _create_readout(weight_var, bias_var, readout_var)
    return Sequential(*first, pool, *second, pool, *third, GlobalAvgPool(), readout)


def wide_resnet(
    depth: int = 16,
    activation: ActivationLike = "relu",
    *,
    width_factor: int = 1,
    weight_var: float = 1.0,
    bias_var: float = 0.0,
    readout_var: float | None = None,
) -> Sequential:
    """Create a wide residual network (Zagoruyko and Komodakis, 2016), without batch normalization.

    Args:
        depth: 6 b + 4, for b blocks in each of the three groups: 10, 16, 22, 28 and so on.
            Default: 16.
        activation: As for `mlp`. Default: "relu".
        width_factor: The first group's channels for each unit of the network's width. Each later
            group has twice as many. The kernel does not depend on it. Default: 1.
        weight_var: The variance of a hidden weight, times the fan-in. Default: 1.
        bias_var: The variance of every bias. Default: 0.
        readout_var: The same as `weight_var`, for the readout. Default: `weight_var`.

    Returns:
        A convolution, three groups of blocks of two 3 × 3 convolutions, the activation, a global
        average pool and the readout. The groups have strides 1, 2 and 2, and each starts with a
        1 × 1 projection shortcut.

    Raises:
        WidthwiseError: `depth` is not 6 b + 4, or an argument is out of range.

    Examples:
        >>> [type(layer).__name__ for layer in ww.wide_resnet(10).layers]
        ['Conv', 'Sum', 'Sum', 'Sum', 'ReLU', 'GlobalAvgPool', 'Dense']
    """
    block_count, remainder = divmod(_validate_depth(depth) - 4, 6)
    if remainder or block_count < 1:
        raise WidthwiseError(f"A WideResNet has depth 10, 16, 22, 28 and so on; got {depth}.")
    phi, factor = (
        create_activation(activation),
        validation.validate_integer("width_factor", width_factor),
    )
    convolve = partial(Conv, padding="same", weight_var=weight_var, bias_var=bias_var)
    layers: list[Layer] = [convolve((3, 3))]
    for group, stride in enumerate((1, 2, 2)):
        widen = partial(convolve, width_factor=factor * 2**group)
        layers.append(Sum([phi, widen((3, 3), stride), phi, widen((3, 3))], widen((1, 1), stride)))
        layers += [Residual(phi, widen((3, 3)), phi, widen((3, 3)))] * (block_count - 1)
    readout = _create_readout(weight_var, bias_var, readout_var)
    return Sequential(*layers, phi, GlobalAvgPool(), readout)


def transformer(
    depth: int = 2,
    activation: ActivationLike = "gelu",
    *,
    vocabulary_size: int | None = None,
    heads: int = 4,
    score_scale: float = 4.0,
    position_var: float = 1.0,
    weight_var: float = 1.0,
    bias_var: float = 0.1,
    readout_var: float | None = None,
) -> Sequential:
    """Create a transformer encoder with pre-normalization, for sequences of vectors or tokens.

    Args:
        depth: The number of blocks. Default: 2.
        activation: As for `mlp`. Default: "gelu".
        vocabulary_size: The number of distinct tokens, for integer inputs of shape (n, length).
            Default: None, for vectors of shape (n, length, channels).
        heads: The finite network's attention heads. Default: 4.
        score_scale: As for `SelfAttention`. Default: 4.
        position_var: The variance of the positional embedding. Default: 1.
        weight_var: The variance of a hidden weight, times the fan-in. Default: 1.
        bias_var: The variance of every bias. Default: 0.1.
        readout_var: The same as `weight_var`, for the readout. Default: `weight_var`.

    Returns:
        `Embedding` or `Dense`, a positional embedding, the blocks, `LayerNorm`, a global average
        pool and the readout. A block has residual attention, and a residual perceptron whose
        hidden layer has four times the width.

    Raises:
        WidthwiseError: The activation is unknown, or an argument is out of range.

    Examples:
        >>> ww.kernel(ww.transformer(1, vocabulary_size=5), [[0, 4, 2], [1, 1, 3]]).shape
        (2, 2)
    """
    dense = partial(Dense, weight_var=weight_var, bias_var=bias_var)
    first = (
        dense() if vocabulary_size is None else Embedding(vocabulary_size, weight_var=weight_var)
    )
    positions = PositionalEmbedding(
        weight_var=validate_hyperparameter("position_var", position_var)
    )
    attention = SelfAttention(score_scale, weight_var=weight_var, bias_var=bias_var, heads=heads)
    perceptron = dense(width_factor=4), create_activation(activation), dense()
    blocks = (
        Residual(LayerNorm(), attention),
        Residual(LayerNorm(), *perceptron),
    ) * _validate_depth(depth)
    readout = _create_readout(weight_var, bias_var, readout_var)
    return Sequential(first, positions, *blocks, LayerNorm(), GlobalAvgPool(), readout)


def rnn(
    depth: int = 1,
    activation: ActivationLike = "erf",
    *,
    pooled: bool = False,
    input_var: float = 1.0,
    weight_var: float = 1.0,
    bias_var: float = 0.1,
    readout_var: float = 1.0,
) -> Sequential:
    """Create a recurrent network for sequences of shape (n, length, channels) or (n, length).

    Args:
        depth: The number of stacked `RNN` layers. Default: 1.
        activation: As for `mlp`. Default: "erf".
        pooled: Whether the readout gets the average over steps, at a cost quadratic in the length,
            or else the last step, at a linear cost. Default: False.
        input_var: The variance of an input weight, times the fan-in. Default: 1.
        weight_var: The same for a recurrent weight. Default: 1.
        bias_var: The variance of every bias. Default: 0.1.
        readout_var: The same as `weight_var`, for the readout. Default: 1.

    Returns:
        The `RNN` layers, `GlobalAvgPool` or `LastStep`, and the readout.

    Raises:
        WidthwiseError: The activation is unknown, or an argument is out of range.

    Examples:
        >>> [type(layer).__name__ for layer in ww.rnn(2).layers]
        ['RNN', 'RNN', 'LastStep', 'Dense']
    """
    layer = RNN(activation, input_var=input_var, weight_var=weight_var, bias_var=bias_var)
    last, readout = (
        GlobalAvgPool() if pooled else LastStep(),
        _create_readout(1.0, bias_var, readout_var),
    )
    return Sequential(*[layer] * _validate_depth(depth), last, readout)


def gcn(
    depth: int = 2,
    activation: ActivationLike = "relu",
    *,
    normalize: bool = True,
    weight_var: float = 2.0,
    bias_var: float = 0.1,
    readout_var: float | None = None,
) -> Sequential:
    """Create a graph convolutional network that gives one output for each graph.

    Its inputs are `ww.Inputs(x, adjacency=...)`, with `x` of shape (n, nodes, channels).

    Args:
        depth: The number of graph convolutions. Default: 2.
        activation: As for `mlp`. Default: "relu".
        normalize: As for `GraphAggregate`. It adds the self-loops. Default: True.
        weight_var: The variance of a hidden weight, times the fan-in. Default: 2.
        bias_var: The variance of every bias. Default: 0.1.
        readout_var: The same as `weight_var`, for the readout. Default: `weight_var`.

    Returns:
        `depth` times `Dense`, `GraphAggregate` and the activation, a global average pool, and the
        readout.

    Raises:
        WidthwiseError: The activation is unknown, or an argument is out of range.

    Examples:
        >>> [type(layer).__name__ for layer in ww.gcn(1).layers]
        ['Dense', 'GraphAggregate', 'ReLU', 'GlobalAvgPool', 'Dense']
    """
    dense = Dense(weight_var=weight_var, bias_var=bias_var)
    hidden = dense, GraphAggregate(normalize=normalize), create_activation(activation)
    readout = _create_readout(weight_var, bias_var, readout_var)
    return Sequential(*hidden * _validate_depth(depth), GlobalAvgPool(), readout)


def resnet(
    depth: int = 8,
    time: float = 1.0,
    activation: ActivationLike = "relu",
    *,
    input_var: float = 1.0,
    weight_var: float = 1.0,
    readout_var: float = 1.0,
    bias_var: float = 0.0,
    shared: bool = True,
    scaling: str = "linear",
) -> Sequential:
    """Create the network V φ(h), where h starts at U x and takes steps h ← h + β W φ(h).

    Args:
        depth: The number of steps. Default: 8.
        time: The total time. Default: 1.
        activation: φ, as for `mlp`. Default: "relu".
        input_var: The variance of U, times the fan-in. Default: 1.
        weight_var: The same for W. Default: 1.
        readout_var: The same for V. Default: 1.
        bias_var: The variance of every bias. Default: 0.
        shared: Whether all steps use the same W. Default: True.
        scaling: "linear" for β = time / depth, or "sqrt" for its square root, which needs
            `shared=False`. Default: "linear".

    Returns:
        `Dense`, a `ResNet` block, the activation and the readout.

    Raises:
        WidthwiseError: The activation is unknown, or an argument is out of range.

    Examples:
        >>> ww.resnet(depth=20).layers[1].depth
        20
    """
    layer = create_activation(activation)
    field = (layer, Dense(weight_var=weight_var, bias_var=bias_var))
    block = ResNet(*field, depth=depth, time=time, shared=shared, scaling=scaling)
    return _wrap_block(block, layer, input_var, readout_var, bias_var)


def neural_ode(
    time: float = 1.0,
    activation: ActivationLike = "relu",
    *,
    input_var: float = 1.0,
    weight_var: float = 1.0,
    readout_var: float = 1.0,
    bias_var: float = 0.0,
    shared: bool = True,
    scaling: str = "linear",
) -> Sequential:
    """Create `resnet` at infinite depth: V φ(h), where h(0) = U x and dh/dt = W φ(h).

    Args:
        time: The total time. Default: 1.
        activation: φ, as for `mlp`. Default: "relu".
        input_var: The variance of U, times the fan-in. Default: 1.
        weight_var: The same for W. Default: 1.
        readout_var: The same for V. Default: 1.
        bias_var: The variance of every bias. Default: 0.
        shared: Whether W is constant in time. Default: True.
        scaling: As for `resnet`. Default: "linear".

    Returns:
        `Dense`, a `NeuralODE` block, the activation and the readout.

    Raises:
        WidthwiseError: The activation is unknown, or an argument is out of range.

    Examples:
        >>> ww.neural_ode(time=2.0).layers[1].time
        2.0
    """
    layer = create_activation(activation)
    field = (layer, Dense(weight_var=weight_var, bias_var=bias_var))
    block = NeuralODE(*field, time=time, shared=shared, scaling=scaling)
    return _wrap_block(block, layer, input_var, readout_var, bias_var)


def _wrap_block(
    block: Layer, activation: Layer, input_var: float, readout_var: float, bias_var: float
) -> Sequential:
    first = Dense(weight_var=validate_hyperparameter("input_var", input_var), bias_var=bias_var)
    return Sequential(first, block, activation, _create_readout(1.0, bias_var, readout_var))


#: By their names on the command line.
PRESETS: dict[str, Callable[..., Sequential]] = {
    preset.__name__.replace("_", "-"): preset
    for preset in (
        mlp,
        cnn,
        paper_cnn,
        myrtle,
        wide_resnet,
        transformer,
        rnn,
        gcn,
        resnet,
        neural_ode,
    )
}
