"""Format versions, and the header that identifies a saved optimizer state."""

from typing import Any

from torch import Tensor

FORMAT_VERSION = 1
PHASES_KEY = "phases"
OPTIMIZER_KEY = "quasi_newton"
# A state of `Phases` also holds that of its running phase, so its key is looked up first.
_HEADER_KEYS = (PHASES_KEY, OPTIMIZER_KEY)


def make_state_header(method: str, params: list[Tensor]) -> dict[str, Any]:
    """Return the entries that say which release, method and model may load a state."""
    sizes = [param.numel() for param in params]
    return {"version": FORMAT_VERSION, "method": method, "sizes": sizes}


def check_version(name: str, version: int, newest: int) -> None:
    """Raise ValueError if the file or state `name` has a format `version` above `newest`."""
    if version > newest:
        raise ValueError(
            f"{name} has format version {version}, but this release reads up to {newest}. "
            "Upgrade lightning_qn."
        )


def check_state_version(state: dict[str, Any]) -> None:
    """Raise ValueError if an optimizer's `state_dict` was written by a newer release."""
    for key in _HEADER_KEYS:
        check_version("The optimizer state", state.get(key, {}).get("version", 0), FORMAT_VERSION)


def get_saved_method(state: dict[str, Any]) -> str | None:
    """Return the `method` of the optimizer that saved `state`, or None for a first-order one."""
    return next((state[key]["method"] for key in _HEADER_KEYS if key in state), None)


def get_validated_section(
    state: dict[str, Any], key: str, method: str, params: list[Tensor]
) -> dict[str, Any]:
    """Return `state[key]`, or raise ValueError if it is not for `method` and `params`."""
    check_state_version(state)
    section: dict[str, Any] | None = state.get(key)
    if not section or section["method"] != method:
        raise ValueError(
            f"This state was not saved by lightning_qn's {method}. "
            "Load only the model's weights, and create a new optimizer."
        )
    expected_sizes = make_state_header(method, params)["sizes"]
    if section["sizes"] != expected_sizes:
        raise ValueError(
            f"The optimizer state is from another model: its parameters have sizes "
            f"{section['sizes']}, and this model's have {expected_sizes}."
        )
    return section
