"""Splitting points, and inferring the task from the targets."""

from functools import partial

import numpy as np
import pytest

from tests.cli.helpers import run_for_error
from tests.datasets.helpers import load_content
from tests.helpers import draw_normal
from widthwise import WidthwiseError
from widthwise.datasets.splitting import SplitOptions


@pytest.fixture
def read(tmp_path):
    return partial(load_content, tmp_path, target=["y"])


def test_a_train_size_takes_the_first_rows_unless_they_are_sorted():
    labels, sizes = np.arange(400) % 4, SplitOptions(train_size=40, holdout=0)
    assert sizes.split_indices(labels)[0].tolist() == list(range(40))
    assert set(np.sort(labels)[sizes.split_indices(np.sort(labels))[0]]) == {0, 1, 2, 3}
    train, holdout = SplitOptions().split_indices(labels)
    assert len(holdout) == 80 and sorted([*train, *holdout]) == list(range(400))


def format_target(cells, name="y"):
    return f"a,{name}\n" + "".join(f"{index}.5,{cell}\n" for index, cell in enumerate(cells))


def draw_integers(method, *arguments):
    return getattr(np.random.default_rng(0), method)(*arguments, size=400)


@pytest.mark.parametrize(
    ("name", "cells", "task"),
    [
        ("y", 25_000 * draw_integers("integers", 4, 16), "regression"),
        ("y", [f"${n}" for n in draw_integers("integers", 1, 4)], "regression"),
        ("y", [f"1:{n}:00" for n in draw_integers("integers", 10, 14)], "regression"),
        ("y", draw_integers("integers", 18, 90), "regression"),
        ("visit_count", draw_integers("integers", 0, 16), "regression"),
        ("y", draw_integers("integers", 0, 10), "classification"),
        ("y", draw_integers("binomial", 2, 0.1), "classification"),
        ("label", draw_integers("integers", 0, 26), "classification"),
    ],
    ids=range(8),
)
def test_an_unambiguous_task_is_inferred(read, name, cells, task):
    assert read(format_target(cells, name), target=[name]).train.task == task


@pytest.mark.parametrize(
    "y",
    [
        draw_integers("integers", 0, 16),
        draw_integers("poisson", 6),
        draw_integers("poisson", 1.5),
        15 * draw_integers("integers", 1, 7),
        draw_integers("integers", 0, 26),
        draw_integers("integers", 1, 101),
    ],
    ids=range(6),
)
def test_an_ambiguous_task_needs_an_option(read, y, tmp_path):
    with pytest.raises(WidthwiseError, match=r"column 'y'.*--task regression or --task class"):
        read(format_target(y))
    assert read(format_target(y), task="regression").train.y.tolist() == y.tolist()
    np.savez(tmp_path / "a.npz", x=draw_normal(len(y), 2), y=y)
    assert "--task" in run_for_error("predict", tmp_path / "a.npz")


def test_labels_that_savetxt_wrote_are_integers(read):
    split = read(format_target(f"{label:.18e}" for label in (0, 1, 1, 0)))
    assert split.train.y.tolist() == list("0110")
