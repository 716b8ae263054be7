"""Tests for task=linear and the predict command, with scikit-learn as the reference."""

import csv
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.special import expit
from sklearn.datasets import dump_svmlight_file, load_diabetes, load_iris, load_svmlight_file
from sklearn.linear_model import Lasso, LogisticRegression

from lightning_qn.cli import predict
from lightning_qn.data.chunks import Chunk
from lightning_qn.data.features import Features
from lightning_qn.tasks import prediction
from lightning_qn.tasks.file_data import FileDataModule
from lightning_qn.tasks.linear import LinearModel
from lightning_qn.tasks.saved_model import SavedModel, load_model
from lightning_qn.tasks.targets import Targets
from tests.helpers.commands import TRAIN, run_command, run_training
from tests.helpers.modules import get_status, make_trainer
from tests.helpers.processes import run_on_ranks

PREDICT_COMMAND = [sys.executable, str(Path(TRAIN[1]).with_name("predict.py"))]


def fit_sklearn_reference(path, l1, weight_decay):
    """Return scikit-learn's optimal objective and the columns with nonzero weights.

    saga does not penalize the intercept, and `intercept_scaling` makes liblinear's penalty on it
    negligible.
    """
    inputs, labels = load_svmlight_file(path, zero_based=True)
    inputs = inputs.toarray()  # with sparse inputs, saga's intercept step is 100 times smaller
    solver_options = (
        {"solver": "saga"} if weight_decay else {"solver": "liblinear", "intercept_scaling": 1e4}
    )
    # Older scikit-learn versions ignore l1_ratio unless penalty is set.
    if LogisticRegression().get_params().get("penalty") == "l2":
        solver_options["penalty"] = "elasticnet" if weight_decay else "l1"
    model = LogisticRegression(
        C=1 / (l1 + weight_decay) / len(labels),
        l1_ratio=l1 / (l1 + weight_decay),
        tol=1e-8,
        max_iter=1000,
        random_state=0,
        **solver_options,
    )
    weights = model.fit(inputs, labels).coef_[0]
    margins = np.where(labels > 0, 1, -1) * model.decision_function(inputs)
    loss = (
        np.logaddexp(0, -margins).mean()
        + l1 * np.abs(weights).sum()
        + weight_decay / 2 * weights @ weights
    )
    return loss, np.flatnonzero(weights).tolist()


def fit_file(path, l1, weight_decay):
    trainer = make_trainer(limit_val_batches=0)
    data = FileDataModule(path)
    model = LinearModel(**data.load(trainer.global_rank, trainer.world_size))
    model.optimizer_config = {
        "_target_": "lightning_qn.LBFGS",
        "shard_history": True,
        "l1": l1,
        "weight_decay": weight_decay,
    }
    trainer.fit(model, datamodule=data)
    output_directory = Path(str(trainer.global_rank))
    output_directory.mkdir()
    data.export(model, output_directory)
    saved_model = load_model(output_directory / "model.pt")
    return get_status(trainer), saved_model.features.columns[saved_model.weight[0] != 0].tolist()


@pytest.mark.slow
@pytest.mark.parametrize("weight_decay", [0, 1e-3])
@pytest.mark.parametrize("name", ["heart_scale", "agaricus.txt.train", "a9a"])
def test_l1_and_elastic_net_match_sklearn_on_one_and_two_ranks(name, weight_decay, outside_data):
    path = outside_data / "libsvm" / name
    l1 = 1e-2 if name == "heart_scale" else 1e-3
    loss, expected_columns = fit_sklearn_reference(path, l1, weight_decay)
    for world_size in (1, 2):
        status, columns = run_on_ranks(world_size, fit_file, path, l1, weight_decay)[0]
        assert status.converged
        assert status.loss == pytest.approx(loss, rel=1e-6)
        if weight_decay or name == "heart_scale":  # the other datasets have collinear columns
            assert columns == expected_columns


def run_predict_process(*arguments):
    process = run_command(*arguments, program=PREDICT_COMMAND)
    assert process.returncode == 0, process.stderr
    header, *rows = csv.reader(process.stdout.splitlines())
    return header, np.array(rows, dtype=float)


@pytest.mark.slow
def test_softmax_matches_sklearn_on_two_ranks_with_wider_one_row_validation_file():
    inputs, labels = load_iris(return_X_y=True)
    labels = np.array([3, 7, 8])[labels]
    dump_svmlight_file(inputs, labels, "my iris.svm", zero_based=False)
    Path("val.svm").write_text("7 1:6 2:3 3:4.5 4:1.4 9:100\n")
    paths = ["data.path=my iris.svm", "data.val_path=val.svm"]
    result, output = run_training(
        "task=linear", *paths, "optimizer.weight_decay=0.01", "trainer.devices=2"
    )
    reference = LogisticRegression(C=100 / 150, solver="newton-cholesky", tol=1e-12).fit(
        inputs, labels
    )
    probability = reference.predict_proba([[6, 3, 4.5, 1.4]])[0, 1]
    assert result["metrics"] == pytest.approx(
        {"val/loss": -np.log(probability), "val/accuracy": 1}, 1e-5
    )
    assert "Warning" not in output

    header, rows = run_predict_process("run/model.pt", "my iris.svm")
    assert header == ["prediction", "p(3)", "p(7)", "p(8)"]
    assert rows[:, 0].tolist() == reference.predict(inputs).tolist()
    np.testing.assert_allclose(rows[:, 1:], reference.predict_proba(inputs), atol=1e-7)


@pytest.mark.slow
def test_lasso_matches_sklearn_under_ddp_spawn_with_narrower_validation_file():
    inputs, targets = load_diabetes(return_X_y=True)
    dump_svmlight_file(inputs, targets, "train.svm")
    dump_svmlight_file(inputs[:9, :4], targets[:9], "val.svm")
    result, output = run_training(
        "task=linear",
        "data.path=train.svm",
        "data.val_path=val.svm",
        "trainer=ddp_spawn",
        "model.kind=least_squares",
        "optimizer=owlqn",
        "optimizer.l1=0.2",
    )
    reference = Lasso(0.2, tol=1e-14).fit(inputs, targets)
    loss = (
        np.mean((reference.predict(inputs) - targets) ** 2) / 2
        + 0.2 * np.abs(reference.coef_).sum()
    )
    assert result["loss"] == pytest.approx(loss, rel=1e-12)
    assert result["metrics"]["nonzero_weights"] == np.count_nonzero(reference.coef_)
    assert f"nonzero_weights {np.count_nonzero(reference.coef_)}" in output
    val_predictions = reference.predict(inputs[:9] * (np.arange(10) < 4))
    assert result["metrics"]["val/rmse"] == pytest.approx(
        np.mean((val_predictions - targets[:9]) ** 2) ** 0.5
    )
    _, rows = run_predict_process("run/model.pt", "val.svm")
    np.testing.assert_allclose(rows[:, 0], val_predictions, rtol=1e-8)


@pytest.mark.slow
def test_command_line_sets_stop_rules_line_search_and_bounds():
    Path("rows.svm").write_text("+1 1:1 2:-1\n-1 1:-2 2:1\n+1 1:-1\n-1 2:2\n")
    result, _ = run_training(
        "task=linear",
        "data.path=rows.svm",
        "optimizer.bounds=[0,null]",
        "optimizer.stop.max_iterations=3",
        "optimizer.line_search_fn={name:backtracking,c1:0.1}",
    )
    assert (result["reason"], result["iterations"], result["metrics"]) == ("total_limit", 3, {})
    first_weight, second_weight = load_model(Path("run/model.pt")).weight[0]
    assert first_weight > 0 == second_weight


@pytest.mark.slow
def test_adam_approaches_sklearn_optimum():
    inputs, labels = load_iris(return_X_y=True)
    dump_svmlight_file(inputs - inputs.mean(0), labels == 1, "rows.svm")
    options = ["optimizer=adam", "optimizer.weight_decay=0.01", "data.batch_size=40"]
    result, _ = run_training("task=linear", "data.path=rows.svm", *options)
    assert 1 < result["loss"] / fit_sklearn_reference("rows.svm", 0, 0.01)[0] < 1.01


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "message"),
    [([], "Set data.path=<file>"), (["data.path=bad.svm", "trainer.devices=2"], "bad.svm, line 2")],
)
def test_invalid_file_gives_short_error_before_ranks_launch(overrides, message):
    Path("bad.svm").write_text("1 1:1\n0 1:x\n")
    process = run_command("task=linear", *overrides)
    assert process.returncode == 1
    assert message in process.stderr
    assert len(process.stderr.splitlines()) <= 3


FORMAT_1_STATE = {
    "linear_model": 1,
    "kind": "logistic",
    "classes": [-1.0, 1.0],
    "columns": torch.tensor([2, 5], dtype=torch.int32),
    "weight": torch.tensor([[1.0, -2.0]]),
    "bias": torch.tensor([0.5]),
}


def run_predict(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["predict", *arguments])
    predict.main()


@pytest.mark.parametrize(
    ("kind", "classes"),
    [("logistic", [0.0, 1.0]), ("softmax", [0.0, 1.0, 2.0]), ("least_squares", [])],
)
def test_saved_model_predictions_match_module(kind, classes, monkeypatch):
    monkeypatch.setattr(prediction, "MAX_SCORES_PER_BATCH", 7)
    targets = Targets(kind, classes)
    module = LinearModel(kind, features=4, outputs=targets.output_count).double()
    module.linear.reset_parameters()
    module.requires_grad_(False)
    features = Features(np.arange(4, dtype=np.int32), is_sparse=False)
    weight, bias = module.linear.weight.numpy(), module.linear.bias.numpy()
    saved_model = SavedModel(targets, features, weight, bias, target_name=None)
    inputs = torch.randn(20, 4, dtype=torch.float64)

    batches = list(prediction.iter_predictions(saved_model, [Chunk(inputs.numpy(), labels=None)]))
    assert all(len(batch.targets) * targets.output_count <= 7 for batch in batches)
    expected = prediction.predict_targets(kind, module(inputs))
    torch.testing.assert_close(torch.cat([batch.targets for batch in batches]), expected)


@pytest.mark.slow
def test_predict_command_does_not_import_lightning_or_hydra():
    script = "import sys, lightning_qn.cli.predict; print(*sys.modules)"
    repository_root = Path(__file__).parents[2]
    output = subprocess.check_output([sys.executable, "-c", script], cwd=repository_root, text=True)
    assert not {"lightning", "hydra"} & set(output.split())


def test_format_1_predicts_rows_with_or_without_labels(monkeypatch):
    torch.save(FORMAT_1_STATE, "model.pt")
    Path("new.svm").write_text("1:9 2:1\n0 5:1 7:9\n")
    run_predict(monkeypatch, "model.pt", "new.svm", "-o", "out.csv")
    header, *rows = csv.reader(Path("out.csv").read_text().splitlines())
    assert header == ["prediction", "p(-1)", "p(1)"]
    assert [row[0] for row in rows] == ["1", "-1"]
    assert [float(row[2]) for row in rows] == pytest.approx(expit([1.5, -1.5]))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["newer.pt", "new.svm", "-o", "out.csv"], "format version 4"),
        (["new.svm", "model.pt", "-o", "out.csv"], "not a valid model.pt"),
        (["model.pt", "bad.svm", "-o", "out.csv"], "line 2"),
        (["model.pt", "missing.svm", "-o", "out.csv"], "missing.svm"),
        (["model.pt", "out.csv", "-o", "out.csv"], "would overwrite the input"),
    ],
)
def test_failed_prediction_reports_error_and_preserves_output_file(arguments, message, monkeypatch):
    torch.save(FORMAT_1_STATE, "model.pt")
    torch.save({**FORMAT_1_STATE, "linear_model": 4}, "newer.pt")
    for name, text in {"new.svm": "1 2:1\n", "bad.svm": "1 2:1\n1 x\n", "out.csv": "kept"}.items():
        Path(name).write_text(text)
    with pytest.raises(SystemExit, match=message):
        run_predict(monkeypatch, *arguments)
    assert Path("out.csv").read_text() == "kept"
