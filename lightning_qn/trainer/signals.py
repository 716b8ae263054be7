"""Stopping a fit on all ranks at the same point, after a signal or an exception on any of them."""

import math
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import NoReturn, TypeVar

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_info

from lightning_qn.distributed.communicator import (
    Communicator,
    is_raised_on_all_ranks,
    mark_raised_on_all_ranks,
)
from lightning_qn.patching import noop
from lightning_qn.replay.objective import InterruptionError
from lightning_qn.trainer import internals
from lightning_qn.trainer.internals import uses_spawn_launcher
from lightning_qn.trainer.stop_requests import StopRequests

T = TypeVar("T")

PEER_TIMEOUT_SECONDS = 20.0  # how long a rank that has failed waits for the others, at least
# After a signal, an evaluation has this long to finish before it is abandoned between batches.
EVALUATION_GRACE_SECONDS = 5.0
_REPEATED_INTERRUPT_SECONDS = 1.0  # a further Ctrl-C after this long interrupts immediately
_NO_SIGNAL = 0


class SignalCoordinator:
    """Defers SIGINT, SIGTERM and SLURM's requeue signal until the ranks' next collective.

    Lightning's own handlers run collectives and save checkpoints at whatever point the signal
    arrives. Inside a line search that would deadlock, or save trial weights.
    """

    def __init__(self, trainer: Trainer, communicator: Communicator) -> None:
        self._trainer = trainer
        self._communicator = communicator
        self._previous_handlers: dict[int, object] = {}
        self._pending_signal = _NO_SIGNAL
        self._signal_time = 0.0
        self._watchdog: threading.Timer | None = None
        self._stop_requests = StopRequests(communicator) if communicator.world_size > 1 else None
        self._is_evaluating = False
        self._longest_evaluation_seconds = 0.0

    def install_handlers(self) -> None:
        """Replace Lightning's signal handlers. Its teardown restores the user's."""
        if threading.current_thread() is not threading.main_thread():
            return
        signal_numbers: list[int] = [signal.SIGTERM]
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal_numbers.append(signal.SIGINT)
        requeue_signal = internals.get_requeue_signal(self._trainer)
        if requeue_signal is not None:
            signal_numbers.append(requeue_signal)
        for number in signal_numbers:
            self._previous_handlers[number] = signal.signal(number, self._record_signal)
        self._previous_handlers[signal.SIGTERM] = internals.get_original_signal_handler(
            self._trainer, signal.SIGTERM
        )

    def raise_if_pending(self) -> None:
        """Raise `InterruptionError` if a signal has arrived.

        Call it only where a collective will pass the exception on to the other ranks.
        """
        if self._pending_signal:
            raise InterruptionError(self._pending_signal)

    def start_replayed_batch(self) -> None:
        """Raise `InterruptionError` if a signal to any rank ends the evaluation at this batch."""
        if not self._is_evaluating:
            return
        deadline = (
            self._signal_time + EVALUATION_GRACE_SECONDS if self._pending_signal else math.inf
        )
        should_stop = time.monotonic() >= deadline
        if self._stop_requests is not None:
            if should_stop:
                self._stop_requests.send()
            should_stop = self._stop_requests.start_batch()
        if should_stop:
            raise InterruptionError(self._pending_signal)

    def gather_or_stop(self, name: str, function: Callable[[], float]) -> list[float]:
        """Return every rank's `function()`, or stop all ranks if one has a signal or raises.

        Args:
            name: The subject of the error message on the other ranks, such as "The data loader".
            function: Returns a non-negative number.
        """

        def call_unless_interrupted() -> float:
            self.raise_if_pending()
            return function()

        with self.stop_on_signal():
            return self._communicator.call_and_gather(name, call_unless_interrupted)

    def run_with_watchdog(self, evaluate: Callable[[], T]) -> T:
        """Return `evaluate()`. If it raises, start a timer that kills the run.

        The other ranks may be blocked in a collective of `training_step`, and never learn of the
        error. The timer is canceled once they have.
        """
        self._cancel_watchdog()
        start_time = time.monotonic()
        if self._stop_requests is not None:
            self._stop_requests.start_evaluation()
        self._is_evaluating = True
        try:
            loss = evaluate()
        except Exception as error:
            if self._communicator.world_size > 1:
                timeout = PEER_TIMEOUT_SECONDS + 3 * self._longest_evaluation_seconds
                self._watchdog = threading.Timer(timeout, self._abort_run, [error, timeout])
                self._watchdog.start()
            raise
        finally:
            self._is_evaluating = False
        seconds = time.monotonic() - start_time
        self._longest_evaluation_seconds = max(self._longest_evaluation_seconds, seconds)
        if self._pending_signal and self._stop_requests is not None:
            self._stop_requests.send()  # a slower rank need not finish
        self.raise_if_pending()
        return loss

    def record_live_pass(self, seconds: float) -> None:
        """Record how long a window's live pass took, as an estimate of an evaluation's duration."""
        self._longest_evaluation_seconds = max(self._longest_evaluation_seconds, seconds)

    @contextmanager
    def stop_on_signal(self, before_stop: Callable[[], object] = noop) -> Iterator[None]:
        """Convert an exception that a signal caused on all ranks to the one Lightning expects.

        Args:
            before_stop: Called on all ranks first, if evaluations are short enough to afford one.
        """
        try:
            yield
        except Exception as error:
            if is_raised_on_all_ranks(error):
                local_signal = error.args[0] if isinstance(error, InterruptionError) else _NO_SIGNAL
                signal_number = int(max(self._communicator.all_gather_scalar(local_signal)))
                if signal_number != _NO_SIGNAL:
                    self._cancel_watchdog()
                    durations = self._communicator.all_gather_scalar(
                        self._longest_evaluation_seconds
                    )
                    if max(durations) < EVALUATION_GRACE_SECONDS:
                        before_stop()
                    self._stop_fit(signal_number)
            raise
        finally:
            self._cancel_watchdog()

    def _record_signal(self, signal_number: int, frame: FrameType | None) -> None:
        if not self._pending_signal:
            self._pending_signal, self._signal_time = signal_number, time.monotonic()
            return
        elapsed_seconds = time.monotonic() - self._signal_time
        if signal_number == signal.SIGINT and elapsed_seconds > _REPEATED_INTERRUPT_SECONDS:
            raise KeyboardInterrupt

    def _stop_fit(self, signal_number: int) -> NoReturn:
        name = signal.Signals(signal_number).name
        rank_zero_info(f"\nReceived {name}: stopping at the last accepted weights.")
        exit_code = 128 + signal_number
        if signal_number == signal.SIGINT:
            if uses_spawn_launcher(self._trainer):
                # torch.multiprocessing treats a spawned rank's KeyboardInterrupt as success.
                raise mark_raised_on_all_ranks(SystemExit(exit_code)) from None
            raise mark_raised_on_all_ranks(KeyboardInterrupt()) from None
        internals.mark_sigterm_received(self._trainer)
        handler = self._previous_handlers.get(signal_number)
        if callable(handler):
            handler(signal_number, None)  # the user's, or Lightning's that saves and requeues
        raise mark_raised_on_all_ranks(internals.create_sigterm_exception(exit_code)) from None

    def _cancel_watchdog(self) -> None:
        if self._watchdog is not None:
            self._watchdog.cancel()
        self._watchdog = None

    def _abort_run(self, error: Exception, timeout: float) -> None:
        traceback.print_exception(error)
        print(
            f"Rank {self._communicator.rank} timed out after waiting {timeout:.0f} s "
            "for the other ranks, and is terminating the run.",
            file=sys.stderr,
            flush=True,
        )
        internals.signal_other_ranks(self._trainer, signal.SIGKILL)
        os._exit(1)  # the main thread is blocked in a collective
