"""The module's state during the replays of one window.

The live pass shows which locations the step and the hooks change. One replay that starts from their
final values then divides them in two:

- A location that the replay changes too, such as a plain counter, is rewound. Each replay starts
  from its value before the window, and so repeats the live pass.
- A location that it leaves alone is held at its final value. Such are updates that `is_replaying`
  guards, updates in hooks, and lazy initialization.

After the replays all of them get their final values back. Other locations are never written.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch import Tensor

from lightning_qn.replay.module_snapshot import ModuleSnapshot
from lightning_qn.replay.state_slots import ItemSlot, Path, Slot

RewindTable = dict[tuple[type, Path], bool]
"""Whether a location is rewound, by the class and path of its slot."""


class WindowState:
    """Saves and restores the buffers and attributes that a window's live pass changes.

    Args:
        snapshot: The module before the window's first batch.
        rewind_table: The results of earlier windows, which `classify_changes` extends.
    """

    def __init__(self, snapshot: ModuleSnapshot, rewind_table: RewindTable) -> None:
        self._snapshot: ModuleSnapshot | None = snapshot  # None once the live pass has ended
        self._rewind_table = rewind_table
        self._initial_buffers = snapshot.buffer_slots
        self._changes: list[Slot] = []  # with their values before the live pass
        self._final_slots: list[Slot] = []
        self._replay_slots: list[Slot] = []
        self._new_objects: ModuleSnapshot | None = None

    @property
    def has_unclassified_changes(self) -> bool:
        """Whether `classify_changes` must run before the replays."""
        return any(_get_key(slot) not in self._rewind_table for slot in self._changes)

    @property
    def has_held_changes(self) -> bool:
        """Whether replays may see other values than the live pass did."""
        return not all(map(self._is_rewound, self._changes))

    def end_live_pass(self) -> None:
        """Find what the live pass has changed. A second call does nothing."""
        snapshot, self._snapshot = self._snapshot, None
        if snapshot is None:
            return
        self._changes = snapshot.find_changes()
        changed_keys = set(map(_get_key, self._changes))
        # A conditional update, such as that of a minimum, may happen in the replays only.
        earlier_keys = [key for key in self._rewind_table.keys() - changed_keys if _is_named(key)]
        slots = self._changes + (snapshot.get_slots(earlier_keys) if earlier_keys else [])
        self._final_slots = [slot.capture() for slot in slots]
        if slots:
            self._new_objects = snapshot.capture_new_objects(self._final_slots)
        changed_paths = {slot.path for slot in self._changes}
        self._initial_buffers = {
            name: slot for name, slot in self._initial_buffers.items() if slot.path in changed_paths
        }
        self._select_replay_slots()

    def classify_changes(self, replay: Callable[[], object]) -> None:
        """Call `replay` on the final values, and record which locations it changes."""
        self._replay_slots = self._final_slots
        replay()
        for slot in self._final_slots:
            self._rewind_table.setdefault(_get_key(slot), slot.is_changed())
        self._select_replay_slots()

    def prepare_replay(self) -> None:
        """Give every location the value that a replay starts from."""
        for slot in self._replay_slots:
            slot.restore()
        if self._new_objects is not None:
            self._new_objects.restore()

    @contextmanager
    def preserve(self) -> Iterator[None]:
        """Undo on exit what replays have changed."""
        slots = [slot.capture() for slot in self._final_slots]
        try:
            yield
        finally:
            for slot in slots:
                slot.restore()
            if self._new_objects is not None:
                self._new_objects.restore()

    def state_dict(self) -> dict[str, Tensor]:
        """Return the buffers' values before the window, on the CPU and by name."""
        return {
            name: slot.value.cpu()
            for name, slot in self._initial_buffers.items()
            if slot.value is not None
        }

    def _is_rewound(self, slot: Slot) -> bool:
        return slot.has_value and self._rewind_table.get(_get_key(slot), False)

    def _select_replay_slots(self) -> None:
        self._replay_slots = self._final_slots.copy()
        for index, slot in enumerate(self._changes):
            if self._is_rewound(slot):
                self._replay_slots[index] = slot


def _get_key(slot: Slot) -> tuple[type, Path]:
    return type(slot), slot.path


def _is_named(key: tuple[type, Path]) -> bool:
    """Return False for an entry such as `history[epoch]`, of which every window adds another."""
    slot_class, path = key
    return slot_class is not ItemSlot or isinstance(path[-1], str)
