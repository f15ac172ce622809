"""The tile loop, and the error control of blocks."""

import numpy as np
import pytest

import widthwise as ww
from tests.helpers import draw_normal
from widthwise.kernels import matrix
from widthwise.kernels.tiling import TileGrid, assemble_matrix

FLOAT64 = np.dtype(np.float64)


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize(
    ("shape", "tile_shape", "is_symmetric"),
    [((7, 7), (3, 3), True), ((6, 6), (6, 6), True), ((5, 11), (2, 4), False)],
)
def test_each_tile_is_computed_once_and_written_to_its_block(
    shape, tile_shape, is_symmetric, is_nested
):
    values, computed = draw_normal(*shape), []
    grid = TileGrid(shape, tile_shape, is_symmetric)

    def compute(tile):
        computed.append((tile.row_index, tile.column_index))
        return values[tile.rows, tile.columns]

    actual = assemble_matrix(grid, compute, FLOAT64, is_nested=is_nested)
    expected = np.tril(values) + np.tril(values, -1).T if is_symmetric else values
    assert np.array_equal(actual, expected)
    assert len(computed) == len(set(computed)) == len(grid)


def test_blocks_of_a_bound_matrix_equal_the_whole(monkeypatch):
    monkeypatch.setattr(matrix, "MAX_CHUNK_SIDE", 4)
    x = draw_normal(11, 3)
    bound, expected = matrix.Kernel(ww.mlp(), x).bind(x, x), ww.kernel(ww.mlp(), x)
    for rows, columns in [(slice(2, 9), slice(2, 9)), (slice(8, 11), slice(0, 10))]:
        np.testing.assert_allclose(bound.compute_block(rows, columns), expected[rows, columns])


def test_a_block_has_the_error_control_of_an_ode():
    def create_network(nodes):
        return ww.Sequential(
            ww.Dense(), ww.NeuralODE(ww.Dense(), time=2.0, nodes=nodes), ww.Dense()
        )

    x = np.ones((1, 2))
    block = matrix.Kernel(create_network(2), x).bind(x, x).compute_block()
    np.testing.assert_allclose(block, np.i0(4), rtol=1e-6)
    assert abs(create_network(2).kernel(x).item() / np.i0(4) - 1) > 1e-3
