"""The communicator of a Trainer's ranks."""

from lightning.pytorch import Trainer

from lightning_qn.distributed.communicator import Communicator


def create_communicator(trainer: Trainer) -> Communicator:
    """Return a communicator for the Trainer's ranks. All ranks must call it."""
    return Communicator(trainer.strategy.root_device, distributed=trainer.world_size > 1)
