"""The position in the training data at which a resumed fit continues, with its random states.

Lightning alone restarts the loader from its first batch, and draws different random numbers.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

from lightning.pytorch import Trainer

from lightning_qn.replay.snapshots import GENERATOR_TYPES, RandomSnapshot, restore_random_states
from lightning_qn.trainer import internals


class DataPosition(NamedTuple):
    """The start of the first incomplete optimizer step on this rank.

    Attributes:
        epoch: The index of the epoch.
        batch_index: The index in that epoch of the step's first batch.
        total_batch_count: The number of earlier batches, over all epochs.
        logger_step: The step under which the next batch is logged.
        global_step: The number of completed optimizer steps.
        epoch_random_state: The generators' states before the epoch's iterator was created.
        batch_random_state: Their states before the step's first batch was fetched.
    """

    epoch: int
    batch_index: int
    total_batch_count: int
    logger_step: int
    global_step: int
    epoch_random_state: RandomSnapshot
    batch_random_state: RandomSnapshot

    def state_dict(self) -> dict[str, Any]:
        """Return the position as a checkpoint stores it."""
        return {
            "epoch": self.epoch,
            "batch": self.batch_index,
            "total_batches": self.total_batch_count,
            "logger_step": self.logger_step,
            "global_step": self.global_step,
            "epoch_random": self.epoch_random_state.state_dict(),
            "batch_random": self.batch_random_state.state_dict(),
        }


class DataPositionTracker:
    """Tracks the data position of a fit. On a resume it restarts the epoch and skips used batches.

    Args:
        trainer: The Trainer, before it has restored its loops.
        patches: Receives the patches of the Trainer, which last until it is closed.
    """

    def __init__(self, trainer: Trainer, patches: ExitStack) -> None:
        self._trainer = trainer
        # The position at which the current step started, or None if it must be recomputed.
        self._step_position: DataPosition | None = None
        # The most recent such position, or None before the fit loop runs.
        self._last_position: DataPosition | None = None
        # The position from a checkpoint, until the fit has reached it.
        self._pending_state: dict[str, Any] | None = None
        self._frozen_state: dict[str, Any] | None = None
        self._is_frozen = False
        self._has_epoch_ended = False
        # The logger step and the total batch count before the current batch.
        self._counts_before_batch = (-1, -1)

        layer = internals.WrapperLayer.DATA_POSITION
        patches.enter_context(internals.wrap_fit_loop_run(trainer, self._run_fit_loop, layer))
        patches.enter_context(internals.wrap_epoch_start(trainer, self._start_epoch))
        patches.enter_context(internals.wrap_advance(trainer, self._run_batch, layer))
        patches.enter_context(internals.wrap_validation(trainer, self._run_validation))

    def end_epoch(self) -> None:
        """Move the position to the next epoch, unless the fit has stopped in mid-epoch."""
        if self._has_epoch_ended or self._trainer.is_last_batch:
            self._step_position = None
            self._has_epoch_ended = True

    def freeze(self) -> None:
        """Fix the position at the end of the fit, so that later random draws do not change it."""
        self._frozen_state = self.state_dict()
        self._is_frozen = True

    def state_dict(self) -> dict[str, Any] | None:
        """Return the position for a checkpoint, or None if the fit has no position yet."""
        if self._is_frozen:
            return self._frozen_state
        if self._pending_state is not None or self._last_position is None:
            return self._pending_state
        return self._compute_position().state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Rewind the loops, which Lightning has restored, to the start of the saved epoch."""
        self._pending_state = state
        internals.rewind_to_epoch_start(
            self._trainer,
            epoch=state["epoch"],
            total_batch_count=state["total_batches"],
            logger_step=state["logger_step"],
        )

    def _compute_position(self) -> DataPosition:
        """Return the start of the step in progress, or else of the next step."""
        position = self._step_position
        if position is not None and position.global_step == self._trainer.global_step:
            return position
        last = self._last_position
        assert last is not None
        if self._has_epoch_ended or self._trainer.is_last_batch:
            return self._capture_position(last.epoch + 1)
        batch_index = internals.get_epoch_batch_count(self._trainer)
        return self._capture_position(last.epoch, batch_index, last.epoch_random_state)

    def _capture_position(
        self, epoch: int, batch_index: int = 0, epoch_random_state: RandomSnapshot | None = None
    ) -> DataPosition:
        """Return a position with the current counters and random state."""
        random_state = self._capture_random_state()
        total_batch_count = internals.get_total_batch_count(self._trainer)
        logger_step = internals.get_logger_step(self._trainer)
        if self._counts_before_batch == (logger_step, total_batch_count - 1):
            logger_step += 1  # Lightning has yet to count the current batch
        return DataPosition(
            epoch=epoch,
            batch_index=batch_index,
            total_batch_count=total_batch_count,
            logger_step=logger_step,
            global_step=self._trainer.global_step,
            epoch_random_state=epoch_random_state or random_state,
            batch_random_state=random_state,
        )

    def _get_loader_generators(self) -> list[Any]:
        """Return the loaders' generators, and then those of their samplers and datasets."""
        loaders = internals.get_flat_train_loaders(self._trainer)
        generators = [loader.generator for loader in loaders if getattr(loader, "generator", None)]
        visited = set(map(id, generators))
        for loader in loaders:
            generators += _find_generators(loader, visited)
        return generators

    def _capture_random_state(self) -> RandomSnapshot:
        return RandomSnapshot(self._trainer.strategy.root_device, self._get_loader_generators())

    def _restore_random_state(self, states: dict[str, Any]) -> None:
        device = self._trainer.strategy.root_device
        restore_random_states(states, device, self._get_loader_generators())

    def _start_step_at(self, position: DataPosition) -> None:
        self._step_position = self._last_position = position

    def _run_fit_loop(self, run: Callable[[], None]) -> None:
        if self._pending_state is not None:
            internals.clear_restart_flags(self._trainer)
            self._restore_random_state(self._pending_state["epoch_random"])
        self._start_step_at(self._capture_position(self._trainer.current_epoch))
        run()

    def _start_epoch(self, start_epoch: Callable[[], None]) -> None:
        # The iterator of epoch 0 is created before this point, and those of later epochs after it.
        epoch = self._trainer.current_epoch
        if epoch > 0:
            if self._pending_state is not None:
                self._restore_random_state(self._pending_state["epoch_random"])
                if internals.get_loader_reload_interval(self._trainer) == 1:
                    internals.force_loader_reload(self._trainer)
            self._start_step_at(self._capture_position(epoch))
        self._has_epoch_ended = False
        start_epoch()

    def _run_batch(self, advance: Callable[[Any], None], data_fetcher: Any) -> None:
        try:
            if self._pending_state is not None and self._pending_state["batch"] > 0:
                self._skip_used_batches(data_fetcher, self._pending_state)
            self._start_step_at(self._compute_position())
            self._pending_state = None
            self._counts_before_batch = (
                internals.get_logger_step(self._trainer),
                internals.get_total_batch_count(self._trainer),
            )
            advance(data_fetcher)
        except StopIteration:
            self._has_epoch_ended = True
            self._pending_state = None
            raise

    def _skip_used_batches(self, data_fetcher: Any, state: dict[str, Any]) -> None:
        for _ in range(state["batch"]):
            next(data_fetcher)
        internals.set_epoch_batch_count(self._trainer, state["batch"])
        self._restore_random_state(state["batch_random"])
        self._step_position = None

    def _run_validation(self, validate: Callable[[], Any]) -> Any:
        """Validate, and leave the generators unchanged, since a resume may skip the validation."""
        if self._last_position is None:  # the sanity check
            return validate()
        step_position = self._step_position
        random_state = self._capture_random_state()
        self._step_position = self._compute_position()  # for checkpoints saved during validation
        results = validate()
        random_state.restore()
        self._step_position = step_position
        return results


def _find_generators(owner: object, visited: set[int]) -> list[Any]:
    """Return the generators of `owner` and of its samplers and datasets, except `visited` ids."""
    generators = []
    for name, value in getattr(owner, "__dict__", {}).items():
        if id(value) in visited:
            continue
        if isinstance(value, GENERATOR_TYPES):
            visited.add(id(value))
            generators.append(value)
        elif name.endswith(("sampler", "dataset")):
            visited.add(id(value))
            generators += _find_generators(value, visited)
    return generators
