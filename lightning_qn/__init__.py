"""Quasi-Newton training for PyTorch and Lightning, on any number of devices."""

from lightning_qn.optim.adam import Adam, AdaMax
from lightning_qn.optim.lbfgs import LBFGS
from lightning_qn.optim.line_search import Backtracking, StrongWolfe
from lightning_qn.optim.phase import Phase
from lightning_qn.optim.phases import Phases
from lightning_qn.optim.rules import StopRules
from lightning_qn.optim.ssbroyden import SSBroyden
from lightning_qn.optim.status import Reason, Status
from lightning_qn.replay.cache import CacheBudget
from lightning_qn.replay.sparse import SparseRows
from lightning_qn.trainer import migrations as _migrations
from lightning_qn.trainer.mixins import OptimizerConfigMixin, QuasiNewtonMixin

__all__ = [
    "LBFGS",
    "AdaMax",
    "Adam",
    "Backtracking",
    "CacheBudget",
    "OptimizerConfigMixin",
    "Phase",
    "Phases",
    "QuasiNewtonMixin",
    "Reason",
    "SSBroyden",
    "SparseRows",
    "Status",
    "StopRules",
    "StrongWolfe",
]

_migrations.register_legacy_modules()
