"""The accelerator and strategy names that the command resolves itself."""

import os
from typing import Any

import torch
from lightning.pytorch.plugins.precision import DoublePrecision
from lightning.pytorch.strategies import ModelParallelStrategy

from lightning_qn import validation


def resolve_strategy_options(options: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of the Trainer `options` with `accelerator=auto` and `strategy=fsdp2` resolved.

    Raises:
        ValueError: If `num_nodes` exceeds 1 outside torchrun and SLURM, or if `devices` is not a
            positive integer under fsdp2.
    """
    options = dict(options)
    if options["accelerator"] == "auto":  # Lightning may select MPS, which does not support ddp.
        options["accelerator"] = "cuda" if torch.cuda.is_available() else "cpu"
    has_cluster_launcher = "MASTER_ADDR" in os.environ or "SLURM_JOB_ID" in os.environ
    if options["num_nodes"] > 1 and not has_cluster_launcher:
        raise ValueError(
            f"num_nodes must be 1 unless a launcher starts the nodes, got {options['num_nodes']}. "
            "Run the command on each node under torchrun --nnodes=..., or under srun."
        )
    if options["strategy"] == "fsdp2":
        device_count = validation.check_positive_integer("devices under fsdp2", options["devices"])
        strategy = ModelParallelStrategy(
            data_parallel_size=device_count * options["num_nodes"],
            tensor_parallel_size=1,
            save_distributed_checkpoint=False,
        )
        if options["precision"] == "64-true":  # This strategy accepts float64 only as a plugin.
            strategy.precision_plugin = DoublePrecision()
            options["precision"] = None
        options["strategy"] = strategy
    return options
