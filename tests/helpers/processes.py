"""A helper that runs a function on several processes that form a process group."""

import gc
import multiprocessing
import os
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist

from lightning_qn.cli.process import leave_process_group

# Ranks fork from a server that has done the slow imports and has never started a thread.
PRELOADED_MODULES = [
    "lightning.pytorch",
    "pytest",
    "sklearn.linear_model",
    "torch._dynamo",
    "lightning_qn.cli.run",
    "torch.distributed.fsdp",
]
FORKSERVER_CONTEXT = multiprocessing.get_context("forkserver")
FORKSERVER_CONTEXT.set_forkserver_preload(PRELOADED_MODULES)


def run_on_ranks(world_size, function, *args, timeout=200, backend="gloo"):
    """Return the result of `function(*args)` on each rank, in rank order.

    Every rank must exit with status 0 within `timeout` seconds.
    """
    with tempfile.TemporaryDirectory() as directory:
        processes = [
            FORKSERVER_CONTEXT.Process(
                target=_run_rank, args=(rank, world_size, backend, directory, function, args)
            )
            for rank in range(world_size)
        ]
        for process in processes:
            process.start()
        deadline = time.monotonic() + timeout
        try:
            for process in processes:
                process.join(max(0, deadline - time.monotonic()))
            assert [process.exitcode for process in processes] == [0] * world_size
        finally:
            for process in processes:
                process.kill()
        return [
            torch.load(Path(directory, f"{rank}.pt"), weights_only=False)
            for rank in range(world_size)
        ]


def _run_rank(rank, world_size, backend, directory, function, args):
    gc.freeze()  # Otherwise a full collection would touch, and so copy, every preloaded page.
    os.chdir(directory)
    os.environ.update(LOCAL_RANK=str(rank), OMP_NUM_THREADS="1")
    torch.set_num_threads(1)
    if backend == "nccl":
        torch.cuda.set_device(rank)
    dist.init_process_group(backend, f"file://{directory}/store", rank=rank, world_size=world_size)
    torch.save(function(*args), f"{rank}.pt")
    dist.barrier()
    leave_process_group()
