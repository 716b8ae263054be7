"""Optimizer states and Trainer checkpoints that release 35c6528 wrote."""

import lightning.pytorch as pl
import pytest
import torch

from lightning_qn import LBFGS, CacheBudget, Phases, SSBroyden
from tests.formats.comparison import (
    FIXTURE_DIRECTORY,
    assert_results_match,
    describe_schema,
    describe_value,
    find_differences,
    flatten_state,
)
from tests.formats.scenarios import (
    CACHE_BUDGET_ARGUMENTS,
    CHECKPOINT_SCENARIOS,
    FILE_SCENARIOS,
    OPTIMIZER_SCENARIOS,
    BudgetedRegression,
    ConfiguredRegression,
    flatten_weights,
    get_load_options,
    make_configured_model,
)

PICKLED_FIXTURE = FIXTURE_DIRECTORY / "cache_budget_hparam.ckpt"
TORCH_FILES = sorted(
    path.relative_to(FIXTURE_DIRECTORY).as_posix()
    for path in FIXTURE_DIRECTORY.rglob("*")
    if path.suffix in (".pt", ".ckpt") and path != PICKLED_FIXTURE
)


def load_state(path):
    """Read a file for comparison, independently of the package's own migrations."""
    classes = [CacheBudget, (CacheBudget, "lightning_qn.loop.cache.CacheBudget")]
    with torch.serialization.safe_globals(classes):
        return torch.load(path, weights_only=True)


@pytest.mark.parametrize("name", TORCH_FILES)
def test_fixture_loads_with_weights_only(name):
    assert isinstance(torch.load(FIXTURE_DIRECTORY / name, weights_only=True), dict)


@pytest.mark.parametrize("name", FILE_SCENARIOS)
def test_resumed_run_matches_release(name):
    assert_results_match(FILE_SCENARIOS[name].resume_run(FIXTURE_DIRECTORY / name), name)


@pytest.mark.parametrize("name", FILE_SCENARIOS)
def test_written_file_keeps_schema(name, tmp_path):
    FILE_SCENARIOS[name].write_file(tmp_path / name)
    actual, expected = load_state(tmp_path / name), load_state(FIXTURE_DIRECTORY / name)
    assert find_differences(actual, expected, describe_schema) == []


@pytest.mark.parametrize("name", OPTIMIZER_SCENARIOS)
def test_loaded_optimizer_saves_equal_values(name):
    _, optimizer = OPTIMIZER_SCENARIOS[name].load_file(FIXTURE_DIRECTORY / name)
    active_optimizer = optimizer.current if isinstance(optimizer, Phases) else optimizer
    if isinstance(active_optimizer, LBFGS | SSBroyden):
        active_optimizer.prepare()  # until then, state_dict() returns the loaded state unparsed
    expected = load_state(FIXTURE_DIRECTORY / name)["optimizer"]
    assert find_differences(optimizer.state_dict(), expected, describe_value) == []


class SaveAtTrainStart(pl.Callback):
    def __init__(self, path):
        self.path = path

    def on_train_start(self, trainer, pl_module):
        trainer.save_checkpoint(self.path, weights_only=False)


@pytest.mark.parametrize("name", CHECKPOINT_SCENARIOS)
def test_resumed_trainer_saves_equal_values(name, tmp_path):
    callbacks = [SaveAtTrainStart(tmp_path / name)]
    CHECKPOINT_SCENARIOS[name].resume_run(FIXTURE_DIRECTORY / name, callbacks)
    actual, expected = load_state(tmp_path / name), load_state(FIXTURE_DIRECTORY / name)
    step_start = expected["lightning_qn"]["opening"]
    if step_start is not None:  # resuming moves the buffers of the step's start into the module
        buffers = step_start.pop("buffers")
        assert find_differences(dict(actual["state_dict"]), buffers, describe_value) == []
    for key in ("global_step", "optimizer_states", "lightning_qn"):
        assert find_differences(actual[key], expected[key], describe_value) == [], key


def test_load_from_checkpoint_builds_optimizer_from_hyperparameters():
    path = FIXTURE_DIRECTORY / "optimizer_hparam.ckpt"
    model = ConfiguredRegression.load_from_checkpoint(path)
    assert flatten_weights(model.state_dict()) == flatten_weights(load_state(path)["state_dict"])
    actual = model.configure_optimizers()
    expected = make_configured_model().configure_optimizers()
    assert isinstance(actual, Phases)
    assert find_differences(actual.state_dict(), expected.state_dict(), describe_value) == []


def test_load_from_checkpoint_unpickles_cache_budget():
    options = get_load_options(weights_only=False)
    model = BudgetedRegression.load_from_checkpoint(PICKLED_FIXTURE, **options)
    assert model.qn_cache == CacheBudget(**CACHE_BUDGET_ARGUMENTS)
    saved_weights = flatten_weights(load_state(PICKLED_FIXTURE)["state_dict"])
    assert flatten_weights(model.state_dict()) == saved_weights


@pytest.mark.parametrize(
    ("name", "path_suffix", "expected"),
    [
        ("lbfgs_preconditioner.pt", "['preconditioner']['decayed']", [True, True]),
        ("lbfgs_fixed_steps.pt", "['unmeasured']", True),
        ("lbfgs_damped.pt", "['damping']['moves']", 1),
        ("ssbroyden_subspace.pt", "['dense']", False),
        ("ssbroyden_dense.pt", "['dense']", True),
        ("phases_adam.pt", "['tally']['waited']", 2),
        ("phases_quasi_newton.pt", "['phases']['index']", 1),
        ("mid_step.ckpt", "['opening']['status']['iterations']", 3),
        ("mid_epoch.ckpt", "['places'][0]['batch']", 1),
    ],
)
def test_fixture_contains_intended_state(name, path_suffix, expected):
    nodes = flatten_state(load_state(FIXTURE_DIRECTORY / name))
    assert [value for path, value in nodes.items() if path.endswith(path_suffix)] == [expected]


def test_schema_comparison_detects_renamed_key_and_changed_type():
    expected = {"run": {"reach": 1.0, "ages": [0], "x": torch.zeros(2)}}
    actual = {"run": {"radius": 1.0, "ages": (0,), "x": torch.ones(2), "added": None}}
    assert find_differences(actual, expected, describe_schema) == [
        "state['run']['reach']: expected float, got no such key",
        "state['run']['ages']: expected list of length 1, got tuple of length 1",
    ]
