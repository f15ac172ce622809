"""The papers' data and networks."""

import numpy as np

import widthwise as ww
from widthwise.experiments.problems import create_cnn_problem, load_images


def test_the_cnn_problem_has_the_papers_network_and_whole_standardised_images(image_paths):
    problem = create_cnn_problem(load_images("cifar10", image_paths["cifar10"], 10, 20), 0.1)
    assert ww.describe(problem.net) == ww.describe(ww.paper_cnn(bias_var=0.1))
    assert problem.x.shape == (10, 32, 32, 3) and np.array_equal(problem.y, np.eye(10))
    assert np.allclose([problem.x.mean(), problem.x.std()], [0, 1])


def test_classes_are_balanced_even_from_a_sorted_file(image_paths):
    images = load_images("mnist", image_paths["mnist"], 20, 10)
    assert np.bincount(images.labels).tolist() == [2] * 10
    assert np.bincount(images.test_labels).tolist() == [1] * 10
