"""Learning curves from the equivalent kernel and from drawn training sets."""

import numpy as np
import pytest
from PIL import Image

import widthwise as ww
from tests.cli.helpers import run_command, run_for_error, run_for_summary, write_csv
from tests.helpers import draw_normal
from tests.inference.helpers import SQUARE, create_homogeneous_target, create_target
from widthwise.core.results import compute_rms


def fit_log_slope(sizes, values):
    return np.polyfit(np.log(sizes), np.log(values), 1)[0]


@pytest.mark.parametrize(
    ("net", "sizes", "draws"),
    [(SQUARE, [100, 800], 60), (ww.mlp(1, "relu"), [300], 12)],
    ids=["square", "relu"],
)
def test_equations_13_and_14_are_the_average_over_drawn_sets(net, sizes, draws):
    problem = net, ww.Sphere(3), create_homogeneous_target(3), ww.Sphere(3).sample(10)
    theory = ww.learning_curve(*problem, noise=3.0, sizes=sizes)
    drawn = ww.learning_curve(*problem, noise=3.0, sizes=sizes, method="draws", draws=draws)
    assert theory.holds.all()
    truth = problem[2](problem[3])
    for actual, expected in (
        (theory.mean.value - truth, drawn.mean.value - truth),
        (theory.coefficient.value, drawn.coefficient.value),
    ):
        assert compute_rms(actual[-1] - expected[-1]) < 0.08 * compute_rms(expected[-1])
    np.testing.assert_allclose(theory.rmse.value[-1], drawn.rmse.value[-1], rtol=0.04)
    np.testing.assert_allclose(theory.correction.value[-1], drawn.correction.value[-1], rtol=0.06)
    np.testing.assert_allclose(theory.parameters, drawn.parameters, rtol=0.02)


def test_the_quadratic_correction_rises_and_then_falls_as_one_over_n():
    problem, sizes = (
        (SQUARE, ww.Sphere(8), create_homogeneous_target(8)),
        [2, 6, 18, 400, 800, 1600],
    )
    drawn = ww.learning_curve(*problem, noise=1.0, sizes=sizes, method="draws", draws=4)
    size = drawn.correction.value
    assert size[0] < size[1] < size[2]
    assert fit_log_slope(sizes[3:], size[3:]) == pytest.approx(-1, abs=0.15)
    assert fit_log_slope(sizes[3:], drawn.rmse.value[3:]) == pytest.approx(-1, abs=0.1)
    theory = ww.learning_curve(*problem, noise=1.0, sizes=[10, 10**5, 10**7])
    assert theory.holds.tolist() == [False, True, True]
    for curve in (theory.rmse, theory.correction):
        assert fit_log_slope(theory.sizes[1:], curve.value[1:]) == pytest.approx(-1, abs=1e-3)


def test_the_relu_correction_falls_more_slowly():
    net, sizes = ww.mlp(1, weight_var=1.0, bias_var=0.0), 10 ** np.arange(5, 9)
    curve = ww.learning_curve(
        net, ww.Sphere(16), create_homogeneous_target(16), noise=0.2, sizes=sizes
    )
    assert curve.holds.all() and np.all(curve.correction.error < 0.01 * curve.correction.value)
    assert fit_log_slope(sizes, curve.rmse.value) == pytest.approx(-1, abs=0.01)
    assert fit_log_slope(sizes, curve.correction.value) == pytest.approx(-0.43, abs=0.01)


def test_a_sample_with_several_outputs_holds_out_its_own_test_points():
    x = draw_normal(500, 2)
    y = np.column_stack([x[:, 0] ** 2, x[:, 0] * x[:, 1]])
    theory, drawn = (
        ww.learning_curve(SQUARE, x, y, noise=5.0, sizes=[5, 200], method=method, draws=32)
        for method in ("equivalent-kernel", "draws")
    )
    assert theory.coefficient.value.shape == drawn.mean.error.shape == (2, 100, 2)
    for name in ("rmse", "correction"):
        value, error = (part[1] for part in getattr(drawn, name))
        assert abs(getattr(theory, name).value[1] - value) < 4 * error < 0.3 * value
    assert ["too few" in line for line in repr(theory).splitlines()[2:]] == [True, False]


def test_default_sizes_and_a_deep_network_without_the_correction():
    curve = ww.learning_curve(
        ww.mlp(3), ww.Sphere(4), create_target(4), noise=0.1, correction=False
    )
    assert curve.sizes[[0, -1]].tolist() == [10, 10**6]
    assert np.all(np.diff(curve.rmse.value) < 0) and curve.correction is None


def test_the_command_gives_the_librarys_curves_in_the_users_units(tmp_path):
    x, plot = draw_normal(50, 2), tmp_path / "curve.png"
    y = 7 + 300 * x[:, 0] * x[:, 1]
    train = write_csv(tmp_path / "train.csv", a=x[:40, 0], b=x[:40, 1], y=y[:40])
    test = write_csv(tmp_path / "test.csv", a=x[40:, 0], b=x[40:, 1], y=["", *y[41:]])
    command = "learning-curve", train, "--target", "y", "--activation", "square", "--plot", plot
    arguments = "--preprocess", "none", "--readout-var", 2, "--noise", 900, "--sizes", "20,5"
    curves = run_for_summary(*command, *arguments, "--test", test)["curves"]
    scale = y[:40].std()
    y = (y - y[:40].mean()) / scale
    problem, options = (ww.mlp(1, "square"), x[:40], y[:40], x[41:], y[41:]), {"sizes": [5, 20]}
    assert [curve["method"] for curve in curves] == ["equivalent-kernel", "draws"]
    for actual in curves:
        curve = ww.learning_curve(
            *problem, noise=900 / scale**2, method=actual["method"], draws=4, **options
        )
        for name in ("rmse", "correction"):
            np.testing.assert_allclose(actual[name]["value"], scale * getattr(curve, name).value)
    assert Image.open(plot).format == "PNG"
    assert "N × correction" not in run_command(*command, "--no-correction", "--method", "draws").out
    unlabelled = write_csv(tmp_path / "new.csv", a=x[40:, 0], b=x[40:, 1])
    assert "with targets" in run_for_error(*command, "--test", unlabelled)


def compute_sphere_curve(net=SQUARE, y=None, **options):
    return ww.learning_curve(net, ww.Sphere(3), y or create_target(3), **{"noise": 0.1} | options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: compute_sphere_curve(ww.mlp(3)), "one hidden Dense layer"),
        (lambda: compute_sphere_curve(y=np.sin), "QuadraticTarget"),
        (lambda: compute_sphere_curve(y=create_target(4)), r"inputs of shape \(4,\)"),
        (lambda: compute_sphere_curve(x_test=np.eye(3)), "Row 0 of x_test is not on the sphere"),
        (lambda: compute_sphere_curve(y_test=np.ones((100, 1))), "y_test has shape"),
        (lambda: compute_sphere_curve(noise=0), "noise must be positive"),
        (lambda: compute_sphere_curve(sizes=[0.5]), "an integer"),
        (lambda: compute_sphere_curve(sizes=[]), "sizes is empty"),
        (lambda: compute_sphere_curve(y=ww.QuadraticTarget(1e60 * np.eye(3))), "overflows"),
        (
            lambda: ww.learning_curve(
                SQUARE, draw_normal(10, 2), draw_normal(10), noise=1, sizes=[9], method="draws"
            ),
            "9 points cannot be drawn from 8",
        ),
    ],
)
def test_invalid_arguments_are_rejected(call, message):
    with pytest.raises(ww.WidthwiseError, match=message):
        call()
