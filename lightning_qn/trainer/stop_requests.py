"""A request from one rank that all ranks abandon a long evaluation.

An evaluation has no collective of its own before its end, so the request goes through the process
group's key-value store. It names a batch that lies a little ahead. Ranks whose `training_step` runs
collectives advance together, and so all stop before that same batch.
"""

import math
import time
import uuid

from torch.distributed import distributed_c10d

from lightning_qn.distributed.communicator import Communicator

POLL_SECONDS = 0.25  # the interval at which a rank looks for a request
_NOTICE_POLLS = 4  # the requested batch lies this many intervals ahead
_MAX_LAG_SECONDS = 5.0  # a rank that is further behind does not advance with the others


class StopRequests:
    """Sends and receives the request. The constructor is a collective.

    Args:
        communicator: The ranks of the fit, of which there are several.
    """

    def __init__(self, communicator: Communicator) -> None:
        fit_id = communicator.all_gather_objects(uuid.uuid4().hex)[0]
        self._key = f"lightning_qn/stop/{fit_id}"
        self._store = distributed_c10d._get_default_store()
        self._start_time = self._next_poll_time = 0.0
        self._batch_count = 0
        self._stop_batch_count = self._stop_time = math.inf

    def start_evaluation(self) -> None:
        """Start counting the batches of an evaluation."""
        self._start_time = time.monotonic()
        self._next_poll_time = self._start_time + POLL_SECONDS
        self._batch_count = 0

    def send(self) -> None:
        """Ask all ranks to stop soon, unless another rank has done so."""
        if self._stop_batch_count == math.inf:
            notice = math.ceil(_NOTICE_POLLS * POLL_SECONDS / self._get_batch_seconds())
            self._store.compare_set(self._key, "", str(self._batch_count + 1 + notice))
            self._receive()

    def start_batch(self) -> bool:
        """Count a batch, and return whether the evaluation must be abandoned before it."""
        self._batch_count += 1
        now = time.monotonic()
        if now >= self._next_poll_time and self._stop_batch_count == math.inf:
            self._next_poll_time = now + POLL_SECONDS
            if self._store.check([self._key]):
                self._receive()
        return self._batch_count >= self._stop_batch_count or now >= self._stop_time

    def _receive(self) -> None:
        self._stop_batch_count = int(self._store.get(self._key))
        self._stop_time = time.monotonic() + max(_MAX_LAG_SECONDS, 4 * self._get_batch_seconds())

    def _get_batch_seconds(self) -> float:
        return max(time.monotonic() - self._start_time, 1e-6) / max(self._batch_count, 1)
