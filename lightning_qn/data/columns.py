"""Lookup of columns and arrays by name."""

from collections import defaultdict
from collections.abc import Sequence
from difflib import get_close_matches

from lightning_qn.data.options import DEFAULT_TARGET_NAMES, ReadOptions
from lightning_qn.data.text import ENCODING_HINT, format_list, has_decoding_error, normalize_text


class NameIndex:
    """A lookup from names to indices that prefers exact matches to case-insensitive ones.

    Args:
        names: The names, in file order.
        kind: The noun used in error messages, "column" or "array".
    """

    def __init__(self, names: Sequence[str], kind: str = "column") -> None:
        self._names = names
        self._kind = kind
        self._indices_by_casefold: dict[str, list[int]] = defaultdict(list)
        for index, name in enumerate(names):
            self._indices_by_casefold[name.casefold()].append(index)

    def find_matches(self, name: str) -> list[int]:
        """Return the indices of the exact matches, or else of the case-insensitive matches."""
        name = normalize_text(name)
        matches = self._indices_by_casefold.get(name.casefold(), [])
        exact_matches = [index for index in matches if self._names[index] == name]
        return exact_matches or matches

    def find_index(self, name: str) -> int:
        """Return the index of `name`, or raise ValueError unless there is exactly one match."""
        matches = self.find_matches(name)
        if len(matches) > 1:
            raise ValueError(
                f"{len(matches)} {self._kind}s are called {name!r}. Give them unique names."
            )
        if not matches:
            suggestions = get_close_matches(name, self._names, n=1)
            hint = f" Did you mean {suggestions[0]!r}?" if suggestions else ""
            raise ValueError(f"there is no {self._kind} {name!r}.{hint} {self._describe_names()}")
        return matches[0]

    def find_target_index(self, target: str | None) -> int:
        """Return the index of `target`, or if it is None, of the only default target name."""
        if target is not None:
            return self.find_index(target)
        matches = [index for name in DEFAULT_TARGET_NAMES for index in self.find_matches(name)]
        reason = ""
        if self._has_y_coordinate():
            matches = [index for index in matches if self._names[index].casefold() != "y"]
            reason = ", because 'y' may be a coordinate"
        if len(matches) != 1:
            raise ValueError(
                f"set data.target to the name of the label {self._kind}{reason}. "
                f"{self._describe_names()}"
            )
        return matches[0]

    def _has_y_coordinate(self) -> bool:
        """Return whether columns x and y are coordinates, with the label in another column."""
        x_indices, y_indices = self.find_matches("x"), self.find_matches("y")
        if self._kind != "column" or not x_indices or not y_indices:
            return False
        if not any(self._names[y_indices[0] + 1 :]):  # the usual position of the label
            return False
        has_fourth_column = len([name for name in self._names if name]) > 3
        return x_indices[0] < y_indices[0] or (has_fourth_column and bool(self.find_matches("z")))

    def _describe_names(self) -> str:
        description = f"The {self._kind}s are {format_list(name for name in self._names if name)}."
        if any(has_decoding_error(name) for name in self._names):
            description += f" The header is not UTF-8. {ENCODING_HINT}"
        return description


def find_id_index(name_index: NameIndex, options: ReadOptions) -> int | None:
    """Return the index of `options.id_column`, which only the training file is required to have."""
    if options.id_column is None:
        return None
    if options.feature_count is not None and not name_index.find_matches(options.id_column):
        return None
    return name_index.find_index(options.id_column)
