"""The count of the branches on a batch's values, which identifies the iteration of a loop.

In `for c in classes: if (y == c).any(): loss += ...`, the first term that a batch computes need not
be that of the first class. The condition runs in every iteration, so its count is the term's index.
"""

import dis
from collections import Counter
from functools import cache
from types import CodeType, FrameType
from typing import NamedTuple

from lightning_qn.replay.terms.call_sites import get_user_frames

_CONDITION_OPCODES = ("POP_JUMP", "JUMP_IF", "TO_BOOL", "UNARY_NOT")

_Invocation = tuple[CodeType, tuple[int, ...]]
"""A function's code, and the offsets of the instructions in its callers."""


class Branch(NamedTuple):
    """An instruction that tests a tensor.

    Attributes:
        invocation: The function that contains it.
        offset: Its offset in that function.
        sources: The indices of the loaders from which the tensor derives.
    """

    invocation: _Invocation
    offset: int
    sources: frozenset[int]


class BranchCounter:
    """Counts how often one run of the training step has executed each `Branch`."""

    def __init__(self) -> None:
        self.counts: Counter[Branch] = Counter()

    def record_test(self, sources: frozenset[int]) -> None:
        """Count the current call of `Tensor.__bool__`, unless a builtin such as `max` makes it."""
        frames = get_user_frames()
        if frames and frames[0].f_lasti in _find_condition_offsets(frames[0].f_code):
            self.counts[Branch(_get_invocation(frames), frames[0].f_lasti, sources)] += 1

    def find_guard(self, sources: frozenset[int]) -> Branch | None:
        """Return the most frequent branch on `sources` that may guard the current call."""
        if not self.counts:
            return None
        frames = get_user_frames()
        offsets = {_get_invocation(frames[i:]): frame.f_lasti for i, frame in enumerate(frames)}
        guards = [
            branch
            for branch in self.counts
            if branch.sources & sources
            and branch.invocation in offsets
            and _precedes_in_loop(branch, offsets[branch.invocation])
        ]
        return max(guards, key=self.counts.__getitem__, default=None)


def _get_invocation(frames: list[FrameType]) -> _Invocation:
    return frames[0].f_code, tuple(frame.f_lasti for frame in frames[1:])


def _precedes_in_loop(branch: Branch, offset: int) -> bool:
    """Return whether `offset` follows `branch` inside every loop that contains `branch`."""
    loops = _find_loops(branch.invocation[0])
    is_in_loops = all(offset in loop for loop in loops if branch.offset in loop)
    return is_in_loops and branch.offset < offset


@cache
def _find_condition_offsets(code: CodeType) -> frozenset[int]:
    return frozenset(
        instruction.offset
        for instruction in dis.get_instructions(code)
        if instruction.opname.startswith(_CONDITION_OPCODES)
    )


@cache
def _find_loops(code: CodeType) -> list[range]:
    """Return the offsets of each loop, from its start to the last jump back to it."""
    last_jumps = {
        instruction.argval: instruction.offset
        for instruction in dis.get_instructions(code)
        if "JUMP" in instruction.opname and instruction.argval < instruction.offset
    }
    return [range(start, end + 1) for start, end in last_jumps.items()]
