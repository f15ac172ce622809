"""Masks, graphs and tokens on the command line and in the estimators."""

import numpy as np
import pytest
from sklearn.model_selection import cross_val_predict

import widthwise as ww
from tests.cli.helpers import read_csv, run_for_error, run_for_summary
from tests.helpers import draw_normal
from widthwise.estimators.preprocessing import METHODS, InputScaler
from widthwise.sklearn import NetworkClassifier, NetworkRegressor

pytestmark = pytest.mark.optimised(False)
LENGTHS = [*np.resize([2, 3, 1], 12), 4, 2]
SEQUENCES = [5 + 3 * draw_normal(length, 2, seed=index) for index, length in enumerate(LENGTHS)]
TOKENS = [sequence[:, 0].astype(int) % 4 for sequence in SEQUENCES]
EDGES = [draw_normal(length, length, seed=index) > 0 for index, length in enumerate(LENGTHS)]
Y = np.array([sequence[-1, 0] for sequence in SEQUENCES[:12]])
BRANCHES = """
[[layers]]
layer = "RNN"
activation = {layer = "ReLU"}
[[layers]]
layer = "Sum"
layers = [{layer = "Dense"}, {layer = "SelfAttention", score_scale = 2.0}]
[[layers]]
layer = "GlobalSumPool"
[[layers]]
layer = "Dropout"
rate = 0.1
[[layers]]
layer = "Dense"
"""
BRANCHED = ww.Sequential(
    ww.RNN("relu"),
    ww.Sum(ww.Dense(), ww.SelfAttention(2.0)),
    *(ww.GlobalSumPool(), ww.Dropout(0.1), ww.Dense()),
)
CASES = {
    "gcn": (["--depth", 1], ww.gcn(1), [SEQUENCES, EDGES]),
    "transformer": (
        ["--depth", 1, "--vocabulary-size", 4],
        ww.transformer(1, vocabulary_size=4),
        [TOKENS],
    ),
    "branches.toml": ([], BRANCHED, [SEQUENCES]),
}


def split_inputs(*fields):
    """Return training and test inputs. The test inputs are longer, and the padding is NaN."""
    parts = (ww.Inputs.from_sequences(*(f[rows] for f in fields)) for rows in np.s_[:12, 12:])
    for part in parts:
        part.x[~part.mask] = np.nan
        yield part


def write_npz(path, **parts):
    arrays = {
        f"{k}_{part}": v for part in parts for k, v in vars(parts[part]).items() if v is not None
    }
    np.savez(path, y_train=Y, **arrays)
    return path


@pytest.mark.parametrize("name", CASES)
def test_predict_a_saved_model_and_a_store_agree_with_the_estimator(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "branches.toml").write_text(BRANCHES)
    options, net, fields = CASES[name]
    train, test = split_inputs(*fields)
    data, network = write_npz("data.npz", train=train, test=test), ["--net", name, *options]
    expected = NetworkRegressor(net).fit(train, Y).predict(test, return_std=True)
    run_for_summary("kernel", data, *network, "--out", "kernel.zarr")
    for arguments in (
        [*network, "--save", "model"],
        ["--model", "model"],
        ["--kernel", "kernel.zarr"],
    ):
        summary = run_for_summary("predict", data, *arguments, "--out", "out.csv")
        columns = read_csv("out.csv")
        np.testing.assert_allclose(
            np.array([columns["mean"], columns["std"]], float), expected, 1e-4
        )
        assert summary["preprocess"] == ("none" if name == "transformer" else "global")
        assert not any("not in the store" in note for note in summary["notes"])


def test_test_sequences_need_no_mask_to_have_another_length(tmp_path):
    train, test = split_inputs(SEQUENCES)
    data = write_npz(tmp_path / "data.npz", train=train, test=ww.Inputs(test.x[:1]))
    summary = run_for_summary("predict", data, "--net", "rnn", "--out", tmp_path / "out.csv")
    assert "activation=Erf" in summary["network"]
    expected = NetworkRegressor(ww.rnn()).fit(train, Y).predict(ww.Inputs(test.x, test.mask))
    assert float(read_csv(tmp_path / "out.csv")["mean"][0]) == pytest.approx(expected[0], 1e-4)


def test_cross_validation_splits_structured_inputs():
    train, _ = split_inputs(SEQUENCES)
    predictions = cross_val_predict(NetworkRegressor(ww.rnn()), train, Y, cv=2)
    expected = NetworkRegressor(ww.rnn()).fit(train[:6], Y[:6]).predict(train[6:])
    np.testing.assert_allclose(predictions[6:], expected)


def test_files_with_a_wrong_structure_are_refused(tmp_path):
    train, test = split_inputs(TOKENS)
    data = write_npz(tmp_path / "data.npz", train=train, test=test)
    options = "--net", "transformer", "--vocabulary-size"
    assert "token indices" in run_for_error("predict", data, *options, 4, "--preprocess", "unit")
    assert "integers from 0 to 2" in run_for_error("predict", data, *options, 3)
    write_npz(data, train=ww.Inputs(train.x, train.mask[:-1]))
    assert "mask_train of shape (11, 3)" in run_for_error("predict", data, *options, 4)
    np.savez(data, x_train=np.zeros((12, 3)), y_train=Y, mask=train.mask)
    assert "_train or _test" in run_for_error("predict", data, *options, 4)


@pytest.mark.parametrize("method", METHODS)
def test_scaling_counts_only_the_valid_positions(method):
    train, test = split_inputs(SEQUENCES)
    scaled, steps = InputScaler.fit(method, train)(test), np.concatenate(SEQUENCES[:12])
    expected = InputScaler.fit(method, steps)(SEQUENCES[-1])
    if method == "norm":
        expected = SEQUENCES[-1] / np.sqrt(np.mean(SEQUENCES[-1] ** 2))
    np.testing.assert_allclose(scaled.x[-1, :2], expected)


def test_a_classifier_never_scales_tokens():
    tokens = np.random.default_rng(0).integers(4, size=(30, 3))
    net = ww.Sequential(ww.Embedding(4), ww.Flatten(), ww.Dense())
    model = NetworkClassifier(net).fit(tokens[:20], tokens[:20, 1] == 2)
    assert model.score(tokens[20:], tokens[20:, 1] == 2) == 1
