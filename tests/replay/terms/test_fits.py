"""Whole fits of losses with several terms, adaptive weights or coupled rows."""

import logging
from functools import partial

import pytest
import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from scipy.optimize import minimize
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn import functional
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch.utils.data import DataLoader

from lightning_qn.distributed.communicator import Communicator
from lightning_qn.distributed.dtensor import gather_full_tensor
from lightning_qn.replay.terms import analyzer
from lightning_qn.replay.terms.evaluation import DatasetBatch, compute_dataset_loss
from tests.helpers.loss_terms import (
    TERMS,
    TermModule,
    add_terms,
    assert_same_evaluation,
    evaluate_first_window,
    evaluate_one_batch,
    make_loader,
    make_rows,
)
from tests.helpers.modules import EveryHookCheckpoint, fit_model, get_status
from tests.helpers.processes import run_on_ranks

CPU = torch.device("cpu")
FALLBACK_MESSAGE = "weighted mean of the batches' losses"
MIXED_LOSS = add_terms(["class_weights", "ignore_index", "masked_mean", "sum"], [1, 2, 0.1, 0.05])


class ConvexModule(TermModule):
    """A linear model with weight decay, which has a single optimum."""

    def __init__(self, compute_loss=MIXED_LOSS, **options):
        super().__init__(compute_loss, weight_decay=0.01, **options)
        self.net = nn.Sequential(nn.Linear(4, 3)).double()
        self.log_scale.requires_grad_(False)

    def configure_model(self):
        if self.device_mesh:
            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])


def get_weights(module):
    return torch.cat([gather_full_tensor(p).detach().flatten() for p in module.net.parameters()])


def fit_scipy_reference(compute_loss, rows):
    module = ConvexModule(compute_loss)
    params = list(module.net.parameters())

    def evaluate(vector):
        vector_to_parameters(torch.tensor(vector), params)
        loss = compute_loss(module, rows) + 0.005 * parameters_to_vector(params).square().sum()
        return loss.item(), parameters_to_vector(torch.autograd.grad(loss, params)).numpy()

    return torch.tensor(minimize(evaluate, get_weights(module), jac=True, tol=1e-10).x)


def check_optimum(module, batch_size=6, **options):
    rows = make_rows(24)
    fit_model(module, make_loader(rows, batch_size), **options)
    expected = fit_scipy_reference(module.compute_loss, rows)
    torch.testing.assert_close(get_weights(module), expected, rtol=0, atol=1e-5)


def check_sharded_optima():
    for compute_loss in (MIXED_LOSS, add_terms(["masked_mean"]), add_terms(["sum"])):
        strategy = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
        check_optimum(
            ConvexModule(compute_loss), batch_size=4, strategy=strategy, precision="32-true"
        )


def test_fit_reaches_one_batch_optimum_without_message(caplog):
    with caplog.at_level(logging.INFO):
        check_optimum(ConvexModule())
    assert FALLBACK_MESSAGE not in caplog.text


@pytest.mark.slow
@pytest.mark.filterwarnings("error:qn_compile")
def test_compiled_fit_reaches_one_batch_optimum():
    module = ConvexModule(add_terms(["class_weights", "clamped_count", "sum"]))
    module.qn_compile = True
    check_optimum(module)


@pytest.mark.slow
@pytest.mark.fsdp
def test_sharded_fit_reaches_one_batch_optimum():
    run_on_ranks(2, check_sharded_optima)


@pytest.mark.parametrize("name", ["mean", "sum_over_length", "reciprocal_length"])
def test_plain_mean_keeps_iterates_and_is_analyzed_once(name, monkeypatch):
    class WeightedModule(TermModule):
        def batch_weight(self, batch):
            return len(batch["x"])

    def fit_weights(module_class):
        module = module_class(add_terms([name, "penalty"]), max_iter=3)
        fit_model(module, make_loader(make_rows(), 5, shuffle=True), max_epochs=4)
        return get_weights(module)

    expected = fit_weights(WeightedModule)
    recorded = []
    record_sample = analyzer.record_sample
    monkeypatch.setattr(
        analyzer, "record_sample", lambda *args: recorded.append(1) or record_sample(*args)
    )
    assert torch.equal(fit_weights(TermModule), expected)
    assert len(recorded) == 5


def test_sum_over_equal_batches_reuses_live_pass():
    module, rows = TermModule(add_terms(["sum"]), max_iter=3), make_rows(24)
    backward_calls = []
    module.net[0].weight.register_hook(lambda gradient: backward_calls.append(gradient.shape))
    trainer = fit_model(module, make_loader(rows, 8), max_epochs=1)
    assert len(backward_calls) == 3 * get_status(trainer).evaluations
    check_optimum(ConvexModule(add_terms(["sum"])), batch_size=8)


def test_term_that_starts_in_later_epoch_is_found():
    def compute_loss(module, batch):
        is_late = module.current_epoch > 0 or module._trainer is None
        return add_terms(["mean", "sum"] if is_late else ["mean"])(module, batch)

    check_optimum(ConvexModule(compute_loss), min_epochs=3)


def add_means_of_present_classes(module, batch):
    output, labels = module.net(batch["x"]), batch["label"]
    return sum(output[labels == label].square().mean() for label in labels.unique())


def average_masked_column_means(module, batch):
    errors = module.net(batch["x"]).square() * batch["mask"]
    return (errors.sum(0) / batch["mask"].sum(0).clamp(min=1)).mean()


def add_row_losses(module, batch):
    pairs = zip(module.net(batch["x"]), batch["y"], strict=True)
    return sum(functional.mse_loss(output, target) for output, target in pairs)


def average_row_losses(module, batch):
    return add_row_losses(module, batch) / len(batch["x"])


def add_class_means_in_generator(module, batch):
    errors = module.net(batch["x"]).square()
    masks = [batch["label"] == label for label in range(3)]
    return sum(errors[mask].mean() for mask in masks if mask.any())


def add_class_means_in_loop(module, batch):
    errors, loss = module.net(batch["x"]).square().sum(1), 0
    for label in range(3):
        mask = batch["label"] == label
        if mask.sum() == 0:
            continue
        loss += (label + 1) * (errors * mask).sum() / mask.sum()
    return loss


def add_class_means_in_function(module, batch):
    def compute_mean(values, mask):
        return values[mask].mean() if mask.any() else 0.0

    errors = module.net(batch["x"]).square()
    return sum(compute_mean(errors, batch["label"] == label) for label in range(3))


def skip_masked_batch(module, batch):
    return module.net(batch["x"])[batch["mask"]].square().mean() if batch["mask"].any() else None


def divide_by_numpy_count(module, batch):
    errors = module.net(batch["x"]).square() * batch["mask"]
    return errors.sum() / max(1, batch["mask"].numpy().sum())


def divide_rows_by_positive_count(module, batch):
    positive_count = (batch["label"] > 0).sum().clamp(min=1)
    return (module.net(batch["x"]).square() / positive_count).sum()


@pytest.mark.parametrize("batch_size", [1, 5, 12])
@pytest.mark.parametrize(
    "compute_loss",
    [
        add_row_losses,
        average_row_losses,
        add_class_means_in_generator,
        add_class_means_in_loop,
        add_class_means_in_function,
        skip_masked_batch,
        divide_by_numpy_count,
        divide_rows_by_positive_count,
    ],
)
def test_loops_conditions_and_guarded_counts_match_one_batch(compute_loss, batch_size):
    rows = make_rows()
    actual = evaluate_first_window(TermModule(compute_loss), make_loader(rows, batch_size))
    assert_same_evaluation(actual, evaluate_one_batch(TermModule(compute_loss), rows))


def compute_contrastive_loss(module, batch):
    scores = module.net(batch["x"]) @ batch["y"].T
    return functional.cross_entropy(scores, torch.arange(len(scores)))


@pytest.mark.parametrize(
    ("compute_loss", "hidden_layer"),
    [
        (compute_contrastive_loss, nn.Tanh),
        (add_means_of_present_classes, nn.Tanh),
        (average_masked_column_means, nn.Tanh),
        (lambda module, batch: add_terms(["mean"])(module, batch).sqrt(), nn.Tanh),
        (add_terms(["class_weights"]), partial(nn.BatchNorm1d, 3)),
    ],
)
def test_coupled_rows_keep_weighted_mean_with_one_message(compute_loss, hidden_layer, caplog):
    loader = make_loader(make_rows(), 10)
    reference = TermModule(
        lambda module, _: sum(len(b["x"]) * compute_loss(module, b) for b in loader) / 23,
        hidden_layer,
    )
    actual = evaluate_first_window(TermModule(compute_loss, hidden_layer), loader)
    assert_same_evaluation(actual, evaluate_one_batch(reference, None))
    caplog.clear()
    with caplog.at_level(logging.INFO):
        fit_model(TermModule(compute_loss, hidden_layer, max_iter=2), loader, max_epochs=3)
    assert caplog.text.count(FALLBACK_MESSAGE) == 1


@pytest.mark.parametrize("average", [lambda t: torch.stack(t).mean(), lambda t: sum(t) / len(t)])
def test_mean_over_present_classes_is_reported_if_batches_have_equally_many(average, caplog):
    def compute_loss(module, batch):
        errors = module.net(batch["x"]).square()
        masks = [batch["label"] == label for label in range(3)]
        return average([errors[mask].mean() for mask in masks if mask.any()])

    with caplog.at_level(logging.INFO):
        evaluate_first_window(TermModule(compute_loss), make_loader(make_rows(), 1))
    assert caplog.text.count(FALLBACK_MESSAGE) == 1


@pytest.mark.parametrize("batch_size", [1, 5])
def test_vector_of_denominators_is_reported(batch_size, caplog):
    def compute_loss(module, batch):
        errors = (module.net(batch["x"]).sum(1, keepdim=True) - batch["x"]).square()
        mask = batch["x"] > 0
        return ((errors * mask).sum(0) / mask.sum(0).clamp(min=1)).mean()

    with caplog.at_level(logging.INFO):
        evaluate_first_window(TermModule(compute_loss), make_loader(make_rows(), batch_size))
    assert caplog.text.count(FALLBACK_MESSAGE) == 1


def test_batch_weight_override_decides():
    class UniformModule(TermModule):
        def batch_weight(self, batch):
            return 1

    compute_loss, loader = add_terms(["sum"]), make_loader(make_rows(), 10)
    reference = TermModule(lambda module, _: sum(compute_loss(module, b) for b in loader) / 3)
    actual = evaluate_first_window(UniformModule(compute_loss), loader)
    assert_same_evaluation(actual, evaluate_one_batch(reference, None))


def test_window_with_nothing_to_count_does_not_end_fit():
    module = ConvexModule(add_terms(["masked_mean"]))
    module.qn_window = 1
    trainer = fit_model(module, make_loader(make_rows(), 5), max_epochs=2)
    assert trainer.global_step == 10
    assert get_weights(module).isfinite().all()


def compute_two_terms(module, batch):
    output = module.net(batch["x"])
    return [TERMS[name](module, output, batch) for name in ("mean", "class_weights")]


def weight_by_detached_ratio(module, terms):
    stacked = torch.stack(terms)
    return (stacked.sum() / stacked).detach()


def weight_by_gradient_norm(module, terms):
    weight = module.net[0].weight
    norms = [torch.autograd.grad(term, weight, retain_graph=True)[0].norm() for term in terms]
    return [1.0, (1 + norms[0]) / (1 + norms[1])]


def weight_by_python_ratio(module, terms):
    return [1.0, terms[0].item() / terms[1].item()]


@pytest.mark.parametrize(
    ("compute_weights", "batch_size"),
    [
        (weight_by_detached_ratio, 24),
        (weight_by_detached_ratio, 7),
        (weight_by_gradient_norm, 24),
        (weight_by_python_ratio, 24),
    ],
)
def test_adaptive_weights_hold_still_within_window(compute_weights, batch_size):
    def add_weighted_terms(module, batch, weights=None):
        terms = compute_two_terms(module, batch)
        weights = compute_weights(module, terms) if weights is None else weights
        return weights[0] * terms[0] + weights[1] * terms[1]

    rows, initial = make_rows(24), ConvexModule()
    initial_weights = compute_weights(initial, compute_two_terms(initial, rows))
    module = ConvexModule(add_weighted_terms, max_iter=200)
    fit_model(module, make_loader(rows, batch_size), max_epochs=1)
    expected = fit_scipy_reference(partial(add_weighted_terms, weights=initial_weights), rows)
    torch.testing.assert_close(get_weights(module), expected, rtol=0, atol=1e-5)


def add_terms_by_detached_ratio(module, batch, weights=None):
    terms = compute_two_terms(module, batch)
    weights = weight_by_detached_ratio(module, terms) if weights is None else weights
    return (weights * torch.stack(terms)).sum()


@pytest.mark.parametrize("batch_size", [24, 7])
def test_detached_ratio_is_kept_until_optimizer_finishes(batch_size):
    def fit_weights(compute_loss):
        module = ConvexModule(compute_loss, max_iter=2)
        fit_model(module, make_loader(rows, batch_size), max_epochs=3)
        return get_weights(module)

    rows, initial = make_rows(24), ConvexModule()
    weights = weight_by_detached_ratio(initial, compute_two_terms(initial, rows))
    expected = fit_weights(partial(add_terms_by_detached_ratio, weights=weights))
    torch.testing.assert_close(fit_weights(add_terms_by_detached_ratio), expected)


def test_fit_ends_at_fixed_point_of_detached_ratio():
    rows, module = make_rows(24), ConvexModule(add_terms_by_detached_ratio, max_iter=10)
    trainer = fit_model(module, make_loader(rows, 12), max_epochs=100)
    assert trainer.current_epoch < 100
    weights = weight_by_detached_ratio(module, compute_two_terms(module, rows))
    expected = fit_scipy_reference(partial(add_terms_by_detached_ratio, weights=weights), rows)
    torch.testing.assert_close(get_weights(module), expected, rtol=0, atol=1e-4)


def test_schedule_in_detached_ratio_takes_effect():
    def compute_loss(module, batch):
        first, second = compute_two_terms(module, batch)
        return first + (module.current_epoch * first / second).detach() * second

    module, rows = ConvexModule(compute_loss, max_iter=1), make_rows(24)
    trainer = fit_model(module, make_loader(rows, 24), max_epochs=2)
    reference = ConvexModule(compute_loss, max_iter=1)
    fit_model(reference, make_loader(rows, 24), max_epochs=1)
    expected = 2 * compute_two_terms(reference, rows)[0].item()
    assert trainer.optimizers[0].first_evaluation[0] == pytest.approx(expected)


def test_detached_shift_follows_parameters():
    def compute_loss(module, batch):
        scores = module.net(batch["x"])
        shift = scores.amax(1, keepdim=True).detach()
        normalizer = ((scores - shift).exp() * shift.exp()).sum(1).log()
        return (normalizer - scores.gather(1, batch["label"][:, None])[:, 0]).mean()

    check_optimum(ConvexModule(compute_loss))


@pytest.mark.slow
@pytest.mark.parametrize("compute_loss", [MIXED_LOSS, add_terms_by_detached_ratio])
def test_resume_is_exact(compute_loss, tmp_path):
    def fit_weights(**options):
        module = TermModule(compute_loss, max_iter=3)
        fit_model(module, make_loader(make_rows(), 12, shuffle=True), max_epochs=2, **options)
        return get_weights(module)

    expected = fit_weights(callbacks=[EveryHookCheckpoint(tmp_path)])
    paths = sorted(tmp_path.glob("*.ckpt"))
    assert paths
    for path in paths:
        assert torch.equal(fit_weights(ckpt_path=path), expected), path.name


def test_dataset_loss_matches_one_batch():
    module, rows = TermModule(MIXED_LOSS), make_rows()

    def iter_batches():
        yield DatasetBatch({"x": torch.zeros(1)}, (), 1)
        for batch in make_loader(rows, 4, shuffle=True):
            yield DatasetBatch(batch, (), len(batch["x"]))

    def run_step(batch):
        return MIXED_LOSS(module, batch) if "y" in batch else None

    loss = compute_dataset_loss(iter_batches, run_step, Communicator(CPU, distributed=False), CPU)
    assert loss == pytest.approx(MIXED_LOSS(module, rows).item(), rel=1e-12)


def test_random_state_is_set_before_live_pass(monkeypatch):
    """As cuDNN's RNN dropout does, the step reseeds whenever the generator's state is set."""
    from lightning_qn.replay import snapshots

    hidden = torch.Generator()

    def set_state(state):
        torch.set_rng_state(state)
        hidden.set_state(state)

    generator = snapshots._HOST_GENERATORS["torch"]._replace(set_state=set_state)
    monkeypatch.setitem(snapshots._HOST_GENERATORS, "torch", generator)

    def compute_loss(module, batch):
        torch.rand(1)
        return (module.net(batch) - torch.rand(3, generator=hidden)).square().mean()

    loader = DataLoader([make_rows()["x"]], batch_size=None)
    assert get_status(fit_model(ConvexModule(compute_loss), loader, max_epochs=1)).decrease > 0
