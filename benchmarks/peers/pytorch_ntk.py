"""The empirical NTK from `torch.func`'s per-example Jacobians, in float64."""

import finite_models
import torch
from torch.nn import functional


def apply_to_row(params, row):
    x = row.permute(2, 0, 1)[None] if row.ndim == 3 else row
    for weight, bias in params[:-1]:
        if weight.ndim == 2:
            x = torch.relu(x @ weight + bias)
        else:
            x = functional.max_pool2d(torch.relu(functional.conv2d(x, weight, bias, padding=1)), 2)
    x = x.permute(0, 2, 3, 1).flatten() if row.ndim == 3 else x
    return x @ params[-1][0] + params[-1][1]


def prepare_ntk(name, n, batch_size=None):
    arrays, x = finite_models.make_problem(name, n)
    params = [
        (torch.tensor(w if w.ndim == 2 else w.transpose(3, 2, 0, 1).copy()), torch.tensor(b))
        for w, b in arrays
    ]
    x = torch.tensor(x)
    compute_jacobians = torch.func.vmap(
        torch.func.jacrev(apply_to_row), (None, 0), chunk_size=batch_size
    )

    def call():
        parts = [part.flatten(1) for layer in compute_jacobians(params, x) for part in layer]
        matrix = sum(part @ part.T for part in parts) / len(arrays[-1][1])
        return finite_models.select_corner(matrix.numpy())

    return call
