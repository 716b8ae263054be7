"""The contract between `trainer/internals.py` and Lightning's private attributes.

The behavior tests run on stock modules, without the mixin, so a failure points at Lightning.
"""

import ast
import importlib
import signal
from contextlib import ExitStack
from functools import partial
from itertools import permutations
from pathlib import Path

import pytest
import torch
from packaging.specifiers import SpecifierSet
from torch.utils.data import DataLoader

import lightning_qn
from lightning_qn import LBFGS, QuasiNewtonMixin
from lightning_qn.trainer import internals
from lightning_qn.trainer.internals import WrapperLayer

BATCH_COUNT = 3
STRATEGY_PATHS = [
    (strategy, path)
    for strategy, paths in internals.REQUIRED_STRATEGY_ATTRIBUTES.items()
    for path in paths
]
ALL_PATHS = {
    *internals.REQUIRED_ATTRIBUTES,
    *internals.UNCHECKED_ATTRIBUTES,
    *(path for _, path in STRATEGY_PATHS),
}


@pytest.fixture(params=["lightning.pytorch", "pytorch_lightning"])
def pl(request):
    """One of Lightning's two packages."""
    return pytest.importorskip(request.param)


def make_trainer(pl, **options):
    defaults = {
        "accelerator": "cpu",
        "devices": 1,
        "max_epochs": 2,
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "num_sanity_val_steps": 0,
    }
    return pl.Trainer(**{**defaults, **options})


def make_loader():
    return DataLoader(torch.arange(2.0 * BATCH_COUNT)[:, None], batch_size=2)


def make_module(pl, *mixins, **methods):
    class Regression(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        def training_step(self, batch, batch_idx):
            return self.layer(batch).square().mean()

        def train_dataloader(self):
            return make_loader()

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), lr=0.01, momentum=0.9)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.5)]

    return type("Module", (*mixins, Regression), methods)()


def make_callback(pl, hook_name, function):
    """Return a callback whose hook calls `function(trainer)`."""
    hook = {hook_name: lambda self, trainer, *args, **kwargs: function(trainer)}
    return type("HookCallback", (pl.Callback,), hook)()


def record_at_hook(pl, hook_name, read, module=None, **options):
    """Fit, and return the values of `read(trainer)` at each call of the hook."""
    values = []
    callback = make_callback(pl, hook_name, lambda trainer: values.append(read(trainer)))
    make_trainer(pl, callbacks=[callback], **options).fit(module or make_module(pl))
    return values


def make_recording_wrapper(calls, label):
    def record_and_call(method, *args, **kwargs):
        calls.append(label)
        return method(*args, **kwargs)

    return record_and_call


def save_checkpoint(pl):
    trainer = make_trainer(pl)
    trainer.fit(make_module(pl))
    trainer.save_checkpoint("saved.ckpt")
    return "saved.ckpt"


def resolve_path(path, **roots):
    root, *names = path.split(".")
    value = roots[root]
    for name in names:
        value = getattr(value, name)
    return value


# The declared names


def test_installed_version_is_supported(pl):
    assert pl.__version__ in SpecifierSet(internals.SUPPORTED_LIGHTNING_VERSIONS)


@pytest.mark.parametrize("path", internals.REQUIRED_ATTRIBUTES)
def test_required_attribute_exists(pl, path):
    resolve_path(path, trainer=make_trainer(pl), module=make_module(pl))


@pytest.mark.parametrize(("strategy_name", "path"), STRATEGY_PATHS)
def test_strategy_attribute_exists(pl, strategy_name, path):
    trainer = make_trainer(pl, strategy=getattr(pl.strategies, strategy_name)())
    resolve_path(path, trainer=trainer)
    internals.check_private_attributes(trainer, make_module(pl))


def test_missing_attribute_is_reported_before_training(pl):
    module = make_module(
        pl, QuasiNewtonMixin, configure_optimizers=lambda self: LBFGS(self.parameters())
    )
    trainer = make_trainer(pl)
    del trainer.fit_loop._last_train_dl_reload_epoch
    with pytest.raises(RuntimeError) as raised:
        trainer.fit(module)
    message = str(raised.value)
    assert "trainer.fit_loop._last_train_dl_reload_epoch" in message
    assert f"{pl.__name__.partition('.')[0]} {pl.__version__}" in message
    assert internals.SUPPORTED_LIGHTNING_VERSIONS in message
    assert trainer.global_step == 0


def find_attribute_names(source):
    """Yield the attribute names that `source` uses on objects other than `self`."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute):
            if not (isinstance(node.value, ast.Name) and node.value.id == "self"):
                yield node.attr
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
            if node.func.id in ("patch_attributes", "wrap_methods"):
                yield from (keyword.arg for keyword in node.keywords if keyword.arg)
            elif node.func.id in ("getattr", "hasattr", "setattr"):
                name = node.args[1]
                if isinstance(name, ast.Constant):
                    yield name.value


def test_no_other_module_uses_the_declared_names():
    # These have other meanings too. Lightning's are only reachable through a name that is checked.
    generic_names = {"advance", "current", "done", "optimizer", "run", "step", "strategy", "total"}
    generic_names |= {"automatic_optimization", "log_metrics"}
    names = {name for path in ALL_PATHS for name in path.split(".")[1:]} - generic_names
    package_directory = Path(lightning_qn.__file__).parent
    uses = {
        f"{path.relative_to(package_directory)}: {name}"
        for path in package_directory.rglob("*.py")
        if path != Path(internals.__file__)
        for name in find_attribute_names(path.read_text())
        if name in names
    }
    assert not uses


def test_every_private_name_in_use_is_declared():
    declared = {name for path in ALL_PATHS for name in path.split(".")}
    used = set(find_attribute_names(Path(internals.__file__).read_text()))
    private = {name for name in used if name.startswith("_") and not name.startswith("__")}
    assert private <= declared


# Wrappers


@pytest.mark.parametrize("layers", list(permutations(list(WrapperLayer)[-3:])))
def test_wrappers_nest_by_layer_in_any_order_of_installation(pl, layers):
    trainer, calls = make_trainer(pl, max_epochs=1), []
    wrappers = [make_recording_wrapper(calls, layer) for layer in layers]
    contexts = list(map(partial(internals.wrap_fit_loop_run, trainer), wrappers, layers))
    for context in contexts:
        context.__enter__()
    trainer.fit(make_module(pl))
    assert calls == sorted(layers, reverse=True)
    for context in contexts:  # not in reverse order
        assert "run" in vars(trainer.fit_loop)
        context.__exit__(None, None, None)
    assert "run" not in vars(trainer.fit_loop)


def test_wrapped_loop_methods_run_in_the_expected_order(pl):
    trainer, calls = make_trainer(pl, max_epochs=1), []
    module = make_module(pl, validation_step=lambda *_: None, val_dataloader=lambda _: [0])
    wrappers = {
        "run": internals.wrap_fit_loop_run,
        "setup": internals.wrap_data_setup,
        "epoch": internals.wrap_epoch_start,
        "batch": partial(internals.wrap_advance, layer=WrapperLayer.DATA_POSITION),
        "step": internals.wrap_precision_step,
        "validation": internals.wrap_validation,
        "restore": internals.wrap_restore_training_state,
    }
    with ExitStack() as stack:
        for label, wrap in wrappers.items():
            stack.enter_context(wrap(trainer, make_recording_wrapper(calls, label)))
        trainer.fit(module)
    start = ["restore", "run", "setup", "epoch", "setup"]
    assert calls == [*start, *["batch", "step"] * BATCH_COUNT, "validation"]


def test_scheduler_update_wrapper_controls_the_schedulers(pl):
    trainer = make_trainer(pl)
    with internals.wrap_scheduler_update(trainer, lambda *args, **kwargs: None):
        trainer.fit(make_module(pl))
    assert trainer.optimizers[0].param_groups[0]["lr"] == 0.01


def test_process_dataloader_wrapper_replaces_the_loader(pl):
    trainer, replacement = make_trainer(pl), make_loader()
    with internals.wrap_process_dataloader(trainer, lambda process, loader: replacement):
        trainer.fit(make_module(pl))
    assert internals.get_flat_train_loaders(trainer) == [replacement]


# Callbacks, strategies and signals


def test_removed_callback_is_not_called_and_the_next_one_is(pl):
    calls = []
    first = make_callback(pl, "on_train_epoch_start", lambda t: internals.remove_callback(t, first))
    second = make_callback(pl, "on_train_epoch_start", calls.append)
    trainer, module = make_trainer(pl, callbacks=[first, second]), make_module(pl)
    assert internals.get_attached_callbacks(module) == []
    assert internals.get_callbacks(trainer) == [first, second]
    trainer.fit(module)
    assert len(calls) == 2
    assert internals.get_attached_callbacks(module) == [second]


@pytest.mark.parametrize(
    ("strategy", "expected"), [("auto", False), ("ddp", False), ("ddp_spawn", True)]
)
def test_spawn_launcher_is_detected(pl, strategy, expected):
    assert internals.uses_spawn_launcher(make_trainer(pl, strategy=strategy)) == expected


def test_process_group_backend_is_gloo_on_cpu(pl):
    assert internals.get_process_group_backend(make_trainer(pl, strategy="ddp")) == "gloo"


def test_launcher_receives_the_signal(pl, monkeypatch):
    internals.signal_other_ranks(make_trainer(pl), signal.SIGTERM)  # which has no launcher
    trainer, signals = make_trainer(pl, strategy="ddp"), []
    monkeypatch.setattr(trainer.strategy.launcher, "kill", signals.append)
    internals.signal_other_ranks(trainer, signal.SIGTERM)
    assert signals == [signal.SIGTERM]


@pytest.mark.parametrize("is_distributed", [False, True])
def test_model_parallel_options_are_read(pl, is_distributed):
    strategy = pl.strategies.ModelParallelStrategy(
        tensor_parallel_size=3, save_distributed_checkpoint=is_distributed
    )
    assert internals.get_tensor_parallel_size(strategy) == 3
    assert internals.saves_distributed_checkpoint(strategy) == is_distributed


def test_optimizers_are_hidden_inside_the_context(pl):
    strategy = pl.strategies.ModelParallelStrategy()
    strategy.optimizers = [torch.optim.SGD([torch.zeros(1)])]
    with internals.hide_optimizers(strategy):
        assert strategy.optimizers == []
    assert len(strategy.optimizers) == 1


@pytest.mark.parametrize(("auto_requeue", "expected"), [(True, signal.SIGHUP), (False, None)])
def test_requeue_signal_is_read_from_slurm_environment(pl, auto_requeue, expected):
    environments = importlib.import_module(f"{pl.__name__}.plugins.environments")
    environment = environments.SLURMEnvironment(auto_requeue, signal.SIGHUP)
    assert internals.get_requeue_signal(make_trainer(pl, plugins=environment)) == expected
    assert internals.get_requeue_signal(make_trainer(pl)) is None


def test_original_signal_handler_is_the_users(pl):
    def handle_signal(signal_number, frame):
        pass

    read = partial(internals.get_original_signal_handler, signal_number=signal.SIGTERM)
    previous_handler = signal.signal(signal.SIGTERM, handle_signal)
    try:
        assert record_at_hook(pl, "on_train_start", read) == [handle_signal]
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def test_marked_sigterm_is_visible_on_the_trainer(pl):
    trainer = make_trainer(pl)
    internals.mark_sigterm_received(trainer)
    assert trainer.received_sigterm


def test_sigterm_broadcast_is_the_only_collective_in_advance(pl, monkeypatch):
    trainer = make_trainer(pl, max_epochs=1)

    def advance_as_two_ranks(advance, data_fetcher):
        with monkeypatch.context() as patch:  # a real collective would raise without a group
            patch.setattr(torch.distributed, "is_initialized", lambda: True)
            patch.setattr(type(trainer), "world_size", 2)
            advance(data_fetcher)

    with (
        internals.wrap_advance(trainer, advance_as_two_ranks, WrapperLayer.UNEVEN_INPUTS),
        internals.disable_sigterm_broadcast(trainer),
    ):
        trainer.fit(make_module(pl))
    assert trainer.global_step == BATCH_COUNT


# Training data


def test_train_loaders_are_set_up_on_demand_and_copied_with_their_mode(pl):
    loaders = pl.utilities.CombinedLoader({"a": [1, 2, 3], "b": [4]}, "min_size")
    trainer = make_trainer(pl, max_epochs=0)
    assert internals.get_flat_train_loaders(trainer) == []
    trainer.fit(make_module(pl, train_dataloader=lambda _: loaders))
    combined = internals.get_train_loaders(trainer)
    copy = internals.copy_combined_loader(combined, [[5, 6, 7], [8, 9]])
    assert [batch for batch, _, _ in copy] == [{"a": 5, "b": 8}, {"a": 6, "b": 9}]
    assert internals.get_flat_train_loaders(trainer) == [[1, 2, 3], [4]]


def test_prepare_batch_converts_and_runs_the_transfer_hooks(pl):
    module = make_module(
        pl,
        on_before_batch_transfer=lambda self, batch, _: batch + 1,
        on_after_batch_transfer=lambda self, batch, _: batch * 2,
    )
    trainer = make_trainer(pl, precision="64-true", max_epochs=0)
    trainer.fit(module)
    batch = internals.prepare_batch(trainer, module, torch.ones(1))
    assert (batch.item(), batch.dtype) == (4.0, torch.float64)


@pytest.mark.parametrize("is_forced", [False, True])
def test_forced_reload_replaces_the_data_fetcher(pl, is_forced):
    def read_fetcher(trainer):
        assert internals.get_loader_reload_interval(trainer) == 5
        if is_forced:
            internals.force_loader_reload(trainer)
        return internals.get_data_fetcher(trainer)

    first, second = record_at_hook(
        pl, "on_train_epoch_end", read_fetcher, reload_dataloaders_every_n_epochs=5
    )
    assert (first is not second) == is_forced


def test_advance_accepts_the_fetcher_adapter(pl):
    last_flags = []
    callback = make_callback(pl, "on_train_batch_end", lambda t: last_flags.append(t.is_last_batch))
    trainer = make_trainer(pl, max_epochs=1, callbacks=[callback])

    def advance_with_adapter(advance, data_fetcher):
        def fetch():
            return next(data_fetcher), internals.is_fetcher_exhausted(data_fetcher)

        advance(internals.DataFetcherAdapter(fetch))

    with internals.wrap_advance(trainer, advance_with_adapter, WrapperLayer.UNEVEN_INPUTS):
        trainer.fit(make_module(pl))
    assert last_flags == [False, False, True]


def test_epoch_limits_set_epoch_length_and_validation_interval(pl):
    def shorten_epoch(trainer):
        assert internals.get_epoch_limits(trainer) == (BATCH_COUNT, BATCH_COUNT)
        internals.set_epoch_limits(trainer, internals.EpochLimits(2, 1))

    steps = []
    callbacks = [
        make_callback(pl, "on_train_start", shorten_epoch),
        make_callback(pl, "on_validation_start", lambda t: steps.append(t.global_step)),
    ]
    module = make_module(pl, validation_step=lambda *_: None, val_dataloader=lambda _: [0])
    make_trainer(pl, max_epochs=1, callbacks=callbacks).fit(module)
    assert steps == [1, 2]


# Progress counters


def read_counters(trainer):
    return (
        trainer.current_epoch,
        internals.get_batch_index(trainer),
        internals.get_epoch_batch_count(trainer),
        internals.get_total_batch_count(trainer),
        internals.get_logger_step(trainer),
    )


def test_counters_include_the_current_batch_except_the_logger_step(pl):
    expected = [
        (epoch, index, index + 1, epoch * BATCH_COUNT + index + 1, epoch * BATCH_COUNT + index)
        for epoch in range(2)
        for index in range(BATCH_COUNT)
    ]
    assert record_at_hook(pl, "on_train_batch_start", read_counters) == expected
    assert record_at_hook(pl, "on_train_batch_end", read_counters) == expected


def test_rewound_fit_repeats_the_epoch_from_the_given_batch(pl):
    counters = []
    callback = make_callback(pl, "on_train_batch_end", lambda t: counters.append(read_counters(t)))
    trainer = make_trainer(pl, callbacks=[callback])

    def rewind_and_run(run):
        assert internals.is_fit_done(trainer)
        internals.rewind_to_epoch_start(trainer, epoch=1, total_batch_count=20, logger_step=30)
        assert not internals.is_fit_done(trainer)
        trainer.fit_loop.restarting = True  # as after a checkpoint from the middle of an epoch
        internals.clear_restart_flags(trainer)
        assert not trainer.fit_loop.restarting
        assert not trainer.fit_loop.epoch_loop.restarting
        run()

    def skip_first_batch(advance, data_fetcher):
        if not counters:
            next(data_fetcher)
            internals.set_epoch_batch_count(trainer, 1)
        advance(data_fetcher)

    with (
        internals.wrap_fit_loop_run(trainer, rewind_and_run),
        internals.wrap_advance(trainer, skip_first_batch, WrapperLayer.DATA_POSITION),
    ):
        trainer.fit(make_module(pl), ckpt_path=save_checkpoint(pl))
    assert counters == [(1, 1, 2, 21, 30), (1, 2, 3, 22, 31)]


@pytest.mark.parametrize("is_automatic", [False, True])
def test_global_step_is_set_for_both_optimization_modes(pl, is_automatic):
    trainer, module = make_trainer(pl), make_module(pl)
    trainer.strategy.connect(module)
    internals.set_global_step(trainer, 7)
    module.automatic_optimization = is_automatic
    assert trainer.global_step == 7


# Optimization


def test_takeover_runs_only_the_given_training_step(pl):
    trainer, module, calls = make_trainer(pl, max_epochs=1), make_module(pl), []
    initial_weight = module.layer.weight.detach().clone()

    def run_training_step(batch, batch_idx):
        calls.append((batch_idx, module.automatic_optimization))
        return module.training_step(batch, batch_idx)

    def run_with_takeover(run):
        trainer.strategy.model = torch.nn.Sequential(module)  # as DDP wraps it
        with internals.take_over_optimization(trainer, module, run_training_step):
            assert trainer.strategy.model is module
            run()
        trainer.strategy.model = module

    with internals.wrap_fit_loop_run(trainer, run_with_takeover):
        trainer.fit(module)
    assert calls == [(index, False) for index in range(BATCH_COUNT)]
    assert module.automatic_optimization
    assert module.layer.weight.grad is None
    assert torch.equal(module.layer.weight, initial_weight)
    assert trainer.optimizers[0].param_groups[0]["lr"] == 0.01


def test_step_schedulers_selects_by_interval_and_kind(pl):
    trainer, module = make_trainer(pl, max_epochs=1), make_module(pl)
    trainer.fit(module)
    module.automatic_optimization = False
    group = trainer.optimizers[0].param_groups[0]
    initial_lr = group["lr"]
    internals.step_schedulers(trainer, module, "step", on_plateau=False)
    internals.step_schedulers(trainer, module, "epoch", on_plateau=True)
    assert group["lr"] == initial_lr
    internals.step_schedulers(trainer, module, "epoch", on_plateau=False)
    assert group["lr"] == initial_lr / 2


# Logging


def test_published_metrics_persist(pl):
    def publish(trainer):
        internals.publish_metrics(trainer, {"value": 2.0}, {"value": torch.tensor(2.0)})

    trainer = make_trainer(pl, callbacks=[make_callback(pl, "on_train_batch_end", publish)])
    trainer.fit(make_module(pl))
    assert trainer.callback_metrics["value"] == trainer.logged_metrics["value"] == 2.0
    assert internals.get_local_progress_bar_metrics(trainer) == {"value": 2.0}


def test_logged_batch_sizes_become_floats(pl):
    def convert_and_read(trainer):
        internals.convert_logged_batch_sizes_to_float(trainer)
        (metric,) = trainer._results.values()
        return metric.cumulated_batch_size

    module = make_module(pl, on_train_batch_start=lambda m, *_: m.log("value", 1.0, on_epoch=True))
    sizes = record_at_hook(pl, "on_train_batch_end", convert_and_read, module, max_epochs=1)
    assert sizes[-1].is_floating_point()
    assert sizes[-1] == 2 * BATCH_COUNT


# Checkpoints


@pytest.mark.parametrize("is_skipped", [False, True])
def test_optimizer_restore_can_be_skipped(pl, is_skipped):
    trainer = make_trainer(pl)
    assert internals.get_loaded_checkpoint(trainer) == {}

    def restore(restore_training_state):
        assert internals.get_loaded_checkpoint(trainer)["global_step"] == 2 * BATCH_COUNT
        with internals.skip_optimizer_restore(trainer) if is_skipped else ExitStack():
            restore_training_state()

    with internals.wrap_restore_training_state(trainer, restore):
        trainer.fit(make_module(pl), ckpt_path=save_checkpoint(pl))
    assert trainer.global_step == 2 * BATCH_COUNT
    assert (not trainer.optimizers[0].state) == is_skipped


class StatefulLoader(DataLoader):
    def state_dict(self):
        return {"index": 0}

    def load_state_dict(self, state):
        pass


@pytest.mark.parametrize("loader_class", [DataLoader, StatefulLoader])
def test_loader_state_is_detected(pl, loader_class):
    trainer = make_trainer(pl)
    trainer.fit(make_module(pl, train_dataloader=lambda _: loader_class(torch.ones(2, 1))))
    trainer.save_checkpoint("saved.ckpt")
    assert internals.has_loader_state(torch.load("saved.ckpt")) == (loader_class is StatefulLoader)


def test_replaced_checkpoint_methods_are_permanent_and_inside_the_validation(pl):
    trainer, calls = make_trainer(pl), []
    validate = make_recording_wrapper(calls, "validate")
    with internals.wrap_load_checkpoint(trainer, validate, WrapperLayer.CHECKPOINT_VALIDATION):
        for _ in range(2):
            internals.replace_checkpoint_methods(
                trainer.strategy,
                optimizer_state=lambda optimizer: {"replaced": True},
                save=make_recording_wrapper(calls, "save"),
                load=make_recording_wrapper(calls, "load"),
            )
        trainer.fit(make_module(pl), ckpt_path=save_checkpoint(pl))
    trainer.save_checkpoint("replaced.ckpt")
    checkpoint = trainer.strategy.load_checkpoint("replaced.ckpt")
    assert checkpoint["optimizer_states"] == [{"replaced": True}]
    assert calls == ["validate", "load", "save", "load"]


# Batch logging, evaluation loaders and weight averaging


def test_batch_logging_follows_batch_hooks_and_can_ignore_interval(pl):
    def training_step(self, batch, batch_idx):
        self.log("index", float(batch_idx))
        return self.layer(batch).square().mean()

    calls, logger = [], pl.loggers.CSVLogger(".")
    logger.log_metrics = lambda metrics, step: calls.append(metrics["index"])
    module = make_module(
        pl, training_step=training_step, on_train_batch_end=lambda *_: calls.append("hook")
    )
    trainer = make_trainer(pl, max_epochs=1, logger=logger, log_every_n_steps=BATCH_COUNT)
    assert internals.get_log_interval(trainer) == BATCH_COUNT
    with internals.wrap_batch_logging(trainer, lambda _: internals.log_batch_metrics(trainer)):
        trainer.fit(module)
    assert calls == ["hook", 0, "hook", 1, "hook", 2]


def test_current_evaluation_loaders_are_those_of_running_validation(pl):
    loaders = [make_loader(), make_loader()]
    module = make_module(
        pl,
        validation_step=lambda self, batch, batch_idx, dataloader_idx: None,
        val_dataloader=lambda self: loaders,
    )
    read = partial(internals.get_current_evaluation_loaders, loader_index=1)
    assert record_at_hook(pl, "on_validation_epoch_start", read, module) == [loaders[1:]] * 2


def test_discarded_train_loaders_are_requested_again(pl):
    requests = []

    def on_fit_start(self):
        assert self.trainer.estimated_stepping_batches == 2 * BATCH_COUNT
        internals.discard_train_loaders(self.trainer)

    def train_dataloader(self):
        requests.append(self.current_epoch)
        return make_loader()

    make_trainer(pl).fit(
        make_module(pl, on_fit_start=on_fit_start, train_dataloader=train_dataloader)
    )
    assert requests == [0, 0]


def test_batch_norm_epoch_of_swa_is_forward_only(pl):
    module, flags = make_module(pl), []
    module.norm = torch.nn.BatchNorm1d(1)
    swa = pl.callbacks.StochasticWeightAveraging(0.01, swa_epoch_start=1)
    recorder = make_callback(
        pl,
        "on_train_epoch_start",
        lambda trainer: flags.append(internals.is_forward_only_epoch(trainer)),
    )
    make_trainer(pl, callbacks=[swa, recorder]).fit(module)
    assert flags == [False, False, True]
