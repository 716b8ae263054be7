"""Process group initialization that is safe when torchrun restarts a job.

torchrun's store outlives a restart, so a rank could read the address of a dead peer from it. Each
attempt therefore prefixes its keys with a new ID. The restart count cannot serve as that ID,
because it can differ between nodes. Instead, rank 0 generates the ID and sends it to each other
rank in a handshake:

1. The rank writes a new nonce to `request/<rank>`.
2. Rank 0 writes the attempt ID to `response/<nonce>`, which no previous attempt can have set.
3. The rank writes `ack/<attempt ID>/<rank>`. Until then rank 0 repeats step 2, because the nonce
   that it read may be from a previous attempt.
"""

import os
import time
import uuid

import torch.distributed as dist
from lightning.pytorch import Trainer
from torch.distributed import PrefixStore, Store  # type: ignore[attr-defined]
from torch.distributed.rendezvous import rendezvous

from lightning_qn.trainer.internals import get_process_group_backend

_POLL_INTERVAL_SECONDS = 0.01


def init_restartable_process_group(trainer: Trainer) -> None:
    """Initialize the default process group if torchrun may restart the job.

    Otherwise do nothing, and Lightning initializes it.
    """
    if os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") == "0" or trainer.world_size == 1:
        return
    store, rank, world_size = next(rendezvous("env://"))
    attempt_id = exchange_attempt_id(store, rank, world_size)
    dist.init_process_group(
        get_process_group_backend(trainer),
        store=PrefixStore(attempt_id, store),
        rank=rank,
        world_size=world_size,
    )


def exchange_attempt_id(store: Store, rank: int, world_size: int) -> str:
    """Return a new ID that is the same on all ranks, whatever stale keys `store` holds."""
    if rank != 0:
        nonce = uuid.uuid4().hex
        store.set(f"request/{rank}", nonce)
        attempt_id = store.get(f"response/{nonce}").decode()
        store.set(f"ack/{attempt_id}/{rank}", "")
        return attempt_id
    attempt_id = uuid.uuid4().hex
    for peer_rank in range(1, world_size):
        while not store.check([f"ack/{attempt_id}/{peer_rank}"]):
            nonce = store.get(f"request/{peer_rank}").decode()
            store.set(f"response/{nonce}", attempt_id)
            time.sleep(_POLL_INTERVAL_SECONDS)
    return attempt_id
