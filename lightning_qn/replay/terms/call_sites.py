"""Keys that identify the same call of a torch function in every batch and on every rank.

A running index would not: a step may skip a term in one batch, and an adaptive solver's number of
operations changes with the weights.
"""

import re
import sys
from collections.abc import Callable, Container, Iterable
from functools import cache
from types import FrameType
from typing import NamedTuple

from torch import Tensor
from torch.overrides import TorchFunctionMode

# Their frames differ between the passes over a batch, or between strategies.
_IGNORED_PACKAGES = (
    "torch.",
    "lightning.",
    "pytorch_lightning.",
    "lightning_qn.replay.",
    "lightning_qn.trainer.",
    "lightning_qn.outputs.",
    "contextlib.",
)
_CALLER_END = re.compile(r":\w+(?=<)")  # the line number of a caller that has a further caller
FINAL_CALLS = ("sum@#1", "clone@#1")


class Slot(NamedTuple):
    """One operand of one call.

    Attributes:
        call: The call's key.
        position: The index in `flatten_operands`.
    """

    call: str
    position: int

    @property
    def function_name(self) -> str:
        """The name of the called function."""
        return self.call.partition("@")[0]


def get_site(key: str) -> str:
    """Return `key` without its count of repetitions."""
    return key.rpartition("#")[0]


def find_site_prefixes(keys: Iterable[str]) -> frozenset[str]:
    """Return the sites of `keys` without one or more of their outermost callers."""
    return frozenset(key[: match.end()] for key in keys for match in _CALLER_END.finditer(key))


class CallSiteMode(TorchFunctionMode):
    """A mode for one run of the training step, which can tell where each call comes from.

    Args:
        appends_calls: Whether to pass the loss through `FINAL_CALLS`, which make it a scalar.
        site_prefixes: `find_site_prefixes` of the only keys that matter. The keys of other calls
            may then be incomplete, which saves most of the walk up the stack.
    """

    def __init__(
        self, *, appends_calls: bool = True, site_prefixes: Container[str] | None = None
    ) -> None:
        self._appends_calls = appends_calls
        self._site_prefixes = site_prefixes
        self._call_counts: dict[str, int] = {}
        self._outermost_frame: FrameType | None = None  # of the user's code

    def run(self, compute_loss: Callable[[], Tensor]) -> Tensor:
        """Return `compute_loss()`, computed under this mode."""
        try:
            with self:
                loss = compute_loss()
                # The appended calls make a loss that is a term an operand too.
                return loss.sum().clone() if self._appends_calls else loss
        finally:
            self._outermost_frame = None  # its locals hold the step's tensors

    def _register_call(self, name: str) -> str:
        """Return the current call's key: `name`, the callers' lines, and a count of repetitions.

        Of the calls with one name, a mode must register all or none.
        """
        site, separator = f"{name}@", ""
        user_frame = None
        frame: FrameType | None = sys._getframe(2)
        while frame is not None and frame.f_code is not _RUN_CODE:
            if not _is_ignored(frame.f_globals.get("__name__")):
                site = f"{site}{separator}{frame.f_code.co_name}:{frame.f_lineno}"
                separator, user_frame = "<", frame
                if frame is self._outermost_frame:
                    break
                if self._site_prefixes is not None and site not in self._site_prefixes:
                    break
            frame = frame.f_back
        else:
            self._outermost_frame = user_frame
        count = self._call_counts[site] = self._call_counts.get(site, 0) + 1
        return f"{site}#{count}"


_RUN_CODE = CallSiteMode.run.__code__


def get_user_frames() -> list[FrameType]:
    """Return the frames of the user's code inside `CallSiteMode.run`, the innermost first."""
    frames = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not _RUN_CODE:
        if not _is_ignored(frame.f_globals.get("__name__")):
            frames.append(frame)
        frame = frame.f_back
    return frames


@cache
def _is_ignored(module_name: str | None) -> bool:
    return f"{module_name}.".startswith(_IGNORED_PACKAGES)
