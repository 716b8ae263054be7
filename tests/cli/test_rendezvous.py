"""Tests of the handshake that gives each torchrun attempt its own keys."""

from concurrent.futures import ThreadPoolExecutor

import torch.distributed as dist

from lightning_qn.cli.rendezvous import exchange_attempt_id


def test_ranks_agree_on_new_id_despite_keys_of_previous_attempt():
    store = dist.HashStore()
    with ThreadPoolExecutor(3) as executor:
        first_ids, second_ids = (
            set(executor.map(lambda rank: exchange_attempt_id(store, rank, 3), range(3)))
            for _ in range(2)
        )
    assert len(first_ids) == len(second_ids) == 1
    assert first_ids != second_ids
