"""The commands predict, fit and kernel, from input files to output files."""

import numpy as np
import pytest
from sklearn.datasets import load_diabetes
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, ConstantKernel, WhiteKernel
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import widthwise as ww
from tests.cli.helpers import read_csv, run_command, run_for_error, run_for_summary, write_csv
from tests.helpers import draw_normal

X, NEW = 5 + 3 * draw_normal(40, 2), 5 + 3 * draw_normal(7, 2, seed=1)
Y = 100 + 20 * np.sin(X[:, 0] / 3) + X[:, 1] + draw_normal(40, seed=2)


@pytest.fixture(autouse=True)
def input_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_csv("train.csv", a=X[:, 0], b=X[:, 1], y=Y)
    write_csv("new.csv", b=NEW[:, 1], a=NEW[:, 0])


TABLES = ("train.csv", "--target", "y", "--test", "new.csv")


def read_numbers(path):
    return {name: np.array(cells, float) for name, cells in read_csv(path).items()}


def test_regression_matches_a_plain_solve_in_the_users_units():
    summary = run_for_summary(
        "predict", *TABLES, "--noise", 4, "--readout-var", 1.5, "--out", "out.csv"
    )
    x = (np.vstack([X, NEW]) - X.mean(0)) / X.std(0)
    k = Y.var() * ww.kernel(ww.mlp(readout_var=1.5), x)
    gain = np.linalg.solve(k[:40, :40] + 4 * np.eye(40), k[:40, 40:]).T
    mean = Y.mean() + gain @ (Y - Y.mean())
    std = np.sqrt(np.diag(k[40:, 40:] - gain @ k[:40, 40:]) + 4)
    table = read_numbers("out.csv")
    assert list(table) == ["mean", "std", "lower", "upper"]
    expected = [mean, std, mean - 1.959964 * std, mean + 1.959964 * std]
    np.testing.assert_allclose(list(table.values()), expected, rtol=1e-7)
    assert summary["noise"] == pytest.approx(4) and summary["fitted_by_evidence"] == []


@pytest.mark.parametrize("options", [(), ("--tune",)])
def test_predictions_scale_with_the_units(options):
    run_for_summary("predict", *TABLES, *options, "--out", "plain.csv")
    write_csv("train.csv", a=1e4 * X[:, 0], b=X[:, 1], y=1e4 * Y)
    write_csv("new.csv", a=1e4 * NEW[:, 0], b=NEW[:, 1])
    run_for_summary("predict", *TABLES, *options, "--out", "scaled.csv")
    for name, column in read_numbers("plain.csv").items():
        np.testing.assert_allclose(read_numbers("scaled.csv")[name], 1e4 * column, rtol=1e-6)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_diabetes_is_as_good_as_a_tuned_rbf_gp_over_ten_splits():
    data = load_diabetes(scaled=False)
    x, y = data.data, data.target
    write_csv("diabetes.csv", **dict(zip(data.feature_names, x.T, strict=True)), target=y)
    scores, baseline_scores, coverage = [], [], []
    for seed in range(10):
        options = "--target", "target", "--seed", seed, "--out", "out.csv", "--with-rows"
        summary = run_for_summary("predict", "diabetes.csv", *options)
        table = read_numbers("out.csv")
        holdout = table["row"].astype(int) - 2
        baseline = GaussianProcessRegressor(
            ConstantKernel() * RBF(3) + WhiteKernel(), normalize_y=True
        )
        baseline = make_pipeline(StandardScaler(), baseline).fit(
            np.delete(x, holdout, 0), np.delete(y, holdout)
        )
        baseline_scores.append(baseline.score(x[holdout], y[holdout]))
        scores.append(1 - np.mean((table["mean"] - y[holdout]) ** 2) / y[holdout].var())
        coverage.append(np.mean((table["lower"] <= y[holdout]) & (y[holdout] <= table["upper"])))
        assert (summary["r2"], summary["coverage"]) == pytest.approx((scores[-1], coverage[-1]))
    assert np.mean(scores) >= np.mean(baseline_scores) - 0.03
    assert 0.90 <= np.mean(coverage) <= 0.99


def test_held_out_rows_do_not_affect_the_fit():
    options = "--target", "y", "--out", "out.csv", "--with-rows"
    run_for_summary("predict", "train.csv", *options)
    before = read_numbers("out.csv")
    x, y, row = X.copy(), Y.copy(), int(before["row"][0]) - 2
    x[row], y[row] = 1e6, -1e6
    run_for_summary("predict", write_csv("train.csv", a=x[:, 0], b=x[:, 1], y=y), *options)
    np.testing.assert_allclose(read_numbers("out.csv")["mean"][1:], before["mean"][1:], rtol=1e-12)


def test_labels_stay_text():
    labels = np.array(["=1+1", "007", "-1"])[np.digitize(X[:, 0], [3, 7])]
    write_csv("train.csv", a=X[:, 0], y=labels)
    write_csv("new.csv", a=[0, 5, 10])
    run_for_summary("predict", *TABLES, "--task", "classification", "--out", "out.csv")
    table = read_csv("out.csv")
    assert table.pop("label") == ["'=1+1", "007", "-1"]
    assert list(table) == ["-1", "007", "'=1+1"]
    np.testing.assert_allclose(np.array(list(table.values()), float).sum(0), 1)


def test_several_targets_keep_their_own_units():
    write_csv("train.csv", a=X[:, 0], b=X[:, 1], y=Y, z=-1000 * Y)
    run_for_summary("predict", *TABLES, "--target", "z", "--out", "out.csv")
    table = read_numbers("out.csv")
    np.testing.assert_allclose(table["z_lower"], -1000 * table["y_upper"])


@pytest.mark.parametrize("target", ["y", "size"])
def test_a_saved_model_predicts_like_a_direct_fit(target):
    kind, size = np.where(X[:, 1] > 5, "red", "blue"), np.where(Y.mean() < Y, "big", "small")
    write_csv("train.csv", a=X[:, 0], kind=kind, **{target: {"y": Y, "size": size}[target]})
    write_csv("new.csv", kind=["red", "blue"], a=[1.5, 9])
    options = "train.csv", "--target", target, "--preprocess", "zca"
    run_for_summary("predict", *options, "--test", "new.csv", "--out", "direct.csv")
    assert run_for_summary("fit", *options, "--save", "model.npz")["train_size"] == 40
    run_for_summary("predict", "new.csv", "--model", "model.npz", "--out", "later.csv")
    assert read_csv("later.csv") == read_csv("direct.csv")
    assert "--noise has no effect" in run_for_error(
        "predict", "new.csv", "--model", "model.npz", "--noise", 1
    )


def test_a_width_gives_the_librarys_prediction():
    options = "--noise", 40, "--readout-var", 1, "--width", 4000, "--out", "out.csv"
    summary = run_for_summary("predict", *TABLES, *options)
    x, new = ((points - X.mean(0)) / X.std(0) for points in (X, NEW))
    post = ww.posterior(ww.mlp(readout_var=1), x, (Y - Y.mean()) / Y.std(), noise=40 / Y.var())
    expected = post.predict(new, width=4000)
    assert summary["method"] == expected.method != "gp"
    np.testing.assert_allclose(read_numbers("out.csv")["mean"], Y.mean() + Y.std() * expected.mean)


def test_a_toml_network_equals_its_preset(tmp_path):
    dense = '[[layers]]\nlayer = "Dense"\nweight_var = 2\nbias_var = 0.1\n'
    text = f'{dense}[[layers]]\nlayer = "ReLU"\n{dense}'
    (tmp_path / "net.toml").write_text(text, encoding="utf-8-sig")
    run_for_summary("predict", *TABLES, "--net", "net.toml", "--out", "file.csv")
    run_for_summary("predict", *TABLES, "--readout-var", 2, "--out", "preset.csv")
    assert read_csv("file.csv") == read_csv("preset.csv")


def test_digits_are_images_of_ten_classes():
    summary = run_for_summary("predict", "digits", "--train-size", 300)
    assert (summary["input_shape"], summary["preprocess"]) == ([8, 8, 1], "global")
    assert summary["classes"] == list("0123456789") and summary["accuracy"] > 0.93


def test_long_work_needs_confirmation():
    np.savez("big.npz", x=draw_normal(300_000, 1), y=draw_normal(300_000))
    assert "--yes" in run_for_error("predict", "big.npz")
    estimate = run_for_summary("predict", "big.npz", "--dry-run", "--out", "out.csv")
    assert list(estimate) == ["estimated_time", "estimated_seconds"]
    assert estimate["estimated_seconds"] > 3600


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (("--out", "train.csv"), "overwrite an input"),
        (("--report", "./new.csv"), "overwrite an input"),
        (("--out", "same", "--save", "same"), "both named"),
        (("--out", "nowhere/out.csv"), "not a writable directory"),
        (("--out", "."), "not a regular file"),
        (("--net", "lstm"), "--net takes mlp"),
        (("--net", "none.toml"), "Cannot read none.toml"),
        (("--time", 2), "does not take --time"),
        (("--activation", "softmax"), "activation must be one of"),
        (("--noise", -1), "noise must not be negative"),
        (("--noise", "nan"), "finite"),
        (("--width", "wide"), "--width takes"),
        (("--width", "8,8"), "1 hidden layers"),
        (("--train-size", 41), "have 40"),
        (("--holdout", 20), "fraction from 0"),
        (("--holdout", 0.5), "only one"),
        (("--preprocess", "minmax"), "standard"),
        (("--drop", "c"), "no column 'c'"),
        (("--seed", -1), "--seed"),
    ],
)
def test_an_invalid_option_gives_one_line_and_changes_no_file(options, cause, tmp_path):
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert cause in run_for_error("predict", *TABLES, *options)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_the_summary_reports_what_was_inferred():
    write_csv("train.csv", id=range(40), a=X[:, 0], b=X[:, 1], y=Y)
    text = run_command("predict", *TABLES).out
    for expected in ("regression", "standard", "ReLU", "noise variance", "excluded 'id'", "upper"):
        assert expected in text


@pytest.mark.parametrize("extra_options", [(), ("--noise", 4), ("--readout-var", 0.5)])
def test_predicting_from_a_store_repeats_its_options_and_computes_no_kernel(
    extra_options, monkeypatch
):
    options = "--target", "y", "--preprocess", "zca", "--seed", 3, "--train-size", 25, "--depth", 2
    run_for_summary("predict", "train.csv", *options, *extra_options, "--out", "direct.csv")
    first = run_for_summary("kernel", "train.csv", *options, "--chunk", 16, "--out", "k.zarr")
    assert (first["tiles"], first["tiles_computed"]) == (6, 6)
    monkeypatch.setattr("widthwise.kernels.matrix.assemble_matrix", None)
    assert (
        run_for_summary("kernel", "train.csv", *options, "--out", "k.zarr")["tiles_computed"] == 0
    )
    run_for_summary(
        "predict", "train.csv", "--kernel", "k.zarr", *extra_options, "--out", "stored.csv"
    )
    for name, column in read_numbers("direct.csv").items():
        np.testing.assert_allclose(read_numbers("stored.csv")[name], column, rtol=1e-6)


def test_a_store_accepts_new_test_points_and_rejects_other_problems(tmp_path):
    run_for_summary("kernel", "train.csv", "--target", "y", "--holdout", 0, "--out", "k.zarr")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    stored = "predict", *TABLES, "--kernel", "k.zarr"
    assert "7 test points not in the store" in run_for_summary(*stored)["notes"][-1]
    for command, cause in [
        ((*stored, "--depth", 2), "another network"),
        ((*stored, "--preprocess", "unit"), "other inputs"),
        ((*stored, "--tune"), "--tune"),
        ((*stored, "--out", "k.zarr/zarr.json"), "inside the input"),
        ((*stored, "--memory", "lots"), "such as 16GB"),
        (("predict", *TABLES, "--kernel", "none.zarr"), "no stored kernel"),
        (("kernel", *TABLES, "--out", "k.zarr"), "test size 0, not 7"),
        (("kernel", *TABLES, "--out", "train.csv"), "not a widthwise kernel store"),
        (("kernel", *TABLES, "--out", "new.zarr", "--noise", 1), "no noise"),
    ]:
        assert cause in run_for_error(*command)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before
