"""Locates the fixtures and compares nested states with them."""

import json
from collections.abc import Mapping
from pathlib import Path

import pytest
import torch

FIXTURE_DIRECTORY = Path(__file__).parent / "35c6528"
EXPECTED_RESULTS = json.loads((FIXTURE_DIRECTORY / "expected.json").read_text())

# Lightning and torch define these entries, and may change them in any version.
THIRD_PARTY_KEYS = {"loops", "pytorch-lightning_version", "scheduler"}


def assert_results_match(actual, name):
    """Compare with the release's results. The tolerance allows for other CPUs' rounding."""
    expected = EXPECTED_RESULTS[name]
    assert actual.keys() == expected.keys()
    for key, value in expected.items():
        if isinstance(value, str | int):
            assert actual[key] == value, key
        elif key == "weights":  # None marks a value that need not match
            pairs = zip(actual[key], value, strict=True)
            compared, released = zip(*(pair for pair in pairs if pair[0] is not None), strict=True)
            assert compared == pytest.approx(released, rel=1e-9, abs=1e-11), key
        else:
            assert actual[key] == pytest.approx(value, rel=1e-9, abs=1e-11), key


def flatten_state(state, path="state"):
    """Return a mapping from the path of each container and leaf to its value."""
    nodes = {path: state}
    if isinstance(state, Mapping):
        for key, value in state.items():
            if key not in THIRD_PARTY_KEYS:
                nodes.update(flatten_state(value, f"{path}[{key!r}]"))
    elif isinstance(state, list | tuple):
        for index, value in enumerate(state):
            nodes.update(flatten_state(value, f"{path}[{index}]"))
    return nodes


def describe_type(value):
    if isinstance(value, torch.Tensor):
        return f"{value.dtype} tensor of shape {tuple(value.shape)}"
    if isinstance(value, list | tuple):
        return f"{type(value).__name__} of length {len(value)}"
    return type(value).__name__


def describe_schema(value):
    """Describe the type. Strings are identifiers that loading compares, so include them."""
    return repr(value) if isinstance(value, str) else describe_type(value)


def describe_value(value):
    if isinstance(value, torch.Tensor):
        return f"{describe_type(value)}: {value.tolist()}"
    if isinstance(value, Mapping | list | tuple):
        return describe_type(value)
    return repr(value)


def find_differences(actual, expected, describe):
    """List the nodes of `expected` that `actual` lacks, or for which `describe` differs."""
    actual_nodes = flatten_state(actual)
    differences = []
    for path, value in flatten_state(expected).items():
        found = describe(actual_nodes[path]) if path in actual_nodes else "no such key"
        if found != describe(value):
            differences.append(f"{path}: expected {describe(value)}, got {found}")
    return differences
