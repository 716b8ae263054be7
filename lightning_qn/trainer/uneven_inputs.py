"""Equal batch counts on all ranks, which Lightning needs since it runs collectives per batch."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from lightning.pytorch import Trainer

from lightning_qn.distributed.communicator import Communicator
from lightning_qn.trainer import internals
from lightning_qn.trainer.signals import SignalCoordinator

# The bits in the result of one rank's fetch.
_HAS_ITEM = 1  # the loader has yielded something, if only None
_HAS_BATCH = 2
_HAS_MORE = 4
_CAN_REPEAT = 8  # the rank has a batch from this or an earlier fetch


class BatchSynchronizer:
    """Fetches each batch on all ranks together. A rank that has none repeats its last batch.

    A rank has no batch if its loader has run out or has yielded None.

    Args:
        trainer: The Trainer of the fit.
        communicator: The ranks of the fit.
        signals: Stops the fit before a batch, if any rank has received a signal.
        patches: Receives the patches of the Trainer, which last until it is closed.

    Attributes:
        is_repeating: Whether this rank's current batch is such a repeat.
        skipped_batch_count: The number of this epoch's batches that were None on all ranks.
    """

    def __init__(
        self,
        trainer: Trainer,
        communicator: Communicator,
        signals: SignalCoordinator,
        patches: ExitStack,
    ) -> None:
        self._trainer = trainer
        self._communicator = communicator
        self._signals = signals
        self._local_fetcher: Any = None
        self._synchronized_fetcher = internals.DataFetcherAdapter(self._fetch_on_all_ranks)
        self._item: Any = None  # the epoch's last batch so far, with its indices
        self.is_repeating = False
        self.skipped_batch_count = 0

        layer = internals.WrapperLayer.UNEVEN_INPUTS
        patches.enter_context(internals.wrap_advance(trainer, self._run_batch, layer))
        # The collective before each batch also carries signals.
        patches.enter_context(internals.disable_sigterm_broadcast(trainer))
        if communicator.world_size > 1:
            wrapper = partial(set_up_data_on_all_ranks, trainer, communicator)
            patches.enter_context(internals.wrap_data_setup(trainer, wrapper))

    def start_epoch(self) -> None:
        """Forget the previous epoch's batches."""
        self._item = None
        self.skipped_batch_count = 0

    def _run_batch(self, advance: Callable[[Any], None], data_fetcher: Any) -> None:
        self._local_fetcher = data_fetcher
        advance(self._synchronized_fetcher)

    def _fetch_on_all_ranks(self) -> tuple[Any, bool]:
        """Return this rank's next item, and whether no rank has another. This is a collective."""
        gathered = self._signals.gather_or_stop("The data loader", self._fetch_locally)
        results = [int(value) for value in gathered]
        if not any(result & _HAS_ITEM for result in results):
            self._item = None
            raise StopIteration
        is_last = not any(result & _HAS_MORE for result in results)
        if not any(result & _HAS_BATCH for result in results):
            self.skipped_batch_count += 1
            return (None, 0, 0), is_last  # which Lightning skips
        self.is_repeating = not results[self._communicator.rank] & _HAS_BATCH
        if not all(result & _CAN_REPEAT for result in results):
            # A rank with no batch so far repeats that of another rank.
            items = self._communicator.all_gather_objects(None if self.is_repeating else self._item)
            if self._item is None:
                self._item = next(item for item in items if item is not None)
        return self._item, is_last

    def _fetch_locally(self) -> int:
        result = 0
        item = next(self._local_fetcher, None)
        if item is not None:
            result |= _HAS_ITEM
            if not internals.is_fetcher_exhausted(self._local_fetcher):
                result |= _HAS_MORE
            if item[0] is not None:
                result |= _HAS_BATCH
                self._item = item
        if self._item is not None:
            result |= _CAN_REPEAT
        return result


def set_up_data_on_all_ranks(
    trainer: Trainer, communicator: Communicator, setup_data: Callable[[], None]
) -> None:
    """Call `setup_data`, and give every rank the epoch length of the longest. A collective."""
    previous_fetcher = internals.get_data_fetcher(trainer)
    setup_data()
    if internals.get_data_fetcher(trainer) is not previous_fetcher:
        limits_by_rank = communicator.all_gather_objects(internals.get_epoch_limits(trainer))
        longest = max(limits_by_rank, key=lambda limits: limits.batch_count or -math.inf)
        internals.set_epoch_limits(trainer, longest)
