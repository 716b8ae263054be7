"""Support for pickles from version 0.2.0, which name classes by their module paths in that version.

A checkpoint holds such a pickle if a `CacheBudget` or `SparseRows` is among its hyperparameters.
`load_from_checkpoint` and `torch.load` offer no hook to translate the path. But pickle looks it up
in `sys.modules`, so a placeholder module there is enough.
"""

import sys
from types import ModuleType

from lightning_qn.replay.cache import CacheBudget
from lightning_qn.replay.sparse import SparseRows

_CLASSES_BY_LEGACY_MODULE: dict[str, list[type]] = {
    "lightning_qn.loop": [],  # needed if the pickle itself triggers the import of lightning_qn
    "lightning_qn.loop.cache": [CacheBudget],
    "lightning_qn.loop.sparse": [SparseRows],
}


def register_legacy_modules() -> None:
    """Add the placeholder modules to `sys.modules`."""
    for name, classes in _CLASSES_BY_LEGACY_MODULE.items():
        module = ModuleType(name, "A placeholder for pickles from lightning_qn 0.2.0.")
        vars(module).update({cls.__name__: cls for cls in classes}, __path__=[])
        sys.modules.setdefault(name, module)
