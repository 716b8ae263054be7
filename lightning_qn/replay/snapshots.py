"""Snapshots of the state that a training step changes beside the gradients.

A replay restores them first, to repeat the live pass, and again afterwards, to undo its effects.
"""

import json
import operator
import random
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lightning_qn.patching import noop

GENERATOR_TYPES = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)


class RandomGenerator(NamedTuple):
    """Uniform access to one random number generator."""

    get_state: Callable[[], Any]
    set_state: Callable[[Any], Any]
    are_states_equal: Callable[[Any, Any], bool]


def adapt_generator(generator: Any) -> RandomGenerator:
    """Wrap an instance of `GENERATOR_TYPES`. Its states load with `weights_only=True`."""
    if isinstance(generator, torch.Generator):
        return RandomGenerator(generator.get_state, generator.set_state, torch.equal)
    if isinstance(generator, random.SystemRandom):  # which has no state
        return RandomGenerator(noop, noop, operator.eq)
    if isinstance(generator, random.Random):
        return RandomGenerator(generator.getstate, generator.setstate, operator.eq)
    if isinstance(generator, np.random.RandomState):
        get_state, set_state = partial(generator.get_state, legacy=False), generator.set_state
    else:
        get_state = partial(getattr, generator.bit_generator, "state")
        set_state = partial(setattr, generator.bit_generator, "state")
    return RandomGenerator(
        lambda: json.dumps(get_state(), default=np.ndarray.tolist),
        lambda state: set_state(json.loads(state)),
        operator.eq,
    )


def _are_numpy_states_equal(first: tuple[Any, ...], second: tuple[Any, ...]) -> bool:
    _, first_words, *first_scalars = first
    _, second_words, *second_scalars = second
    return first_scalars == second_scalars and np.array_equal(first_words, second_words)


_HOST_GENERATORS = {
    "torch": RandomGenerator(torch.get_rng_state, torch.set_rng_state, torch.equal),
    "python": RandomGenerator(random.getstate, random.setstate, tuple.__eq__),
    "numpy": RandomGenerator(np.random.get_state, np.random.set_state, _are_numpy_states_equal),
}


def _get_generators(
    device: torch.device, loader_generators: Sequence[Any]
) -> dict[str, RandomGenerator]:
    """Return the generators by their keys in a checkpoint."""
    generators = _HOST_GENERATORS.copy()
    if device.type != "cpu":
        backend = getattr(torch, device.type)
        generators[device.type] = RandomGenerator(
            partial(backend.get_rng_state, device),
            partial(backend.set_rng_state, device=device),
            torch.equal,
        )
    for index, generator in enumerate(loader_generators):
        generators[f"loader {index}"] = adapt_generator(generator)
    return generators


class RandomSnapshot:
    """The states of the global generators of torch, the device, Python and NumPy.

    Args:
        device: The device whose generator is included.
        loader_generators: The data loaders' and samplers' own generators, which are included too.
    """

    def __init__(self, device: torch.device, loader_generators: Sequence[Any] = ()) -> None:
        self._states = {
            key: (generator, generator.get_state())
            for key, generator in _get_generators(device, loader_generators).items()
        }

    def drop_unchanged(self) -> None:
        """Drop the generators that have not been used since the snapshot was taken."""
        self._states = {
            key: (generator, state)
            for key, (generator, state) in self._states.items()
            if not generator.are_states_equal(state, generator.get_state())
        }

    def restore(self) -> None:
        """Set the generators to the saved states."""
        for generator, state in self._states.values():
            generator.set_state(state)

    def state_dict(self) -> dict[str, Any]:
        """Return the saved states as values that load with `weights_only=True`."""
        states = {key: state for key, (_, state) in self._states.items()}
        algorithm, words, *scalars = states["numpy"]
        states["numpy"] = (algorithm, words.tolist(), *scalars)
        return states


def restore_random_states(
    states: dict[str, Any], device: torch.device, loader_generators: Sequence[Any]
) -> None:
    """Set the generators from the result of `RandomSnapshot.state_dict`."""
    for key, generator in _get_generators(device, loader_generators).items():
        if key in states:
            generator.set_state(states[key])


class MetricSnapshot:
    """The state of a module's torchmetrics."""

    def __init__(self, module: nn.Module) -> None:
        self._entries = [
            (metric, dict(vars(metric)), metric.metric_state) for metric in find_metrics(module)
        ]

    def use_temporary_state(self) -> None:
        """Give the metrics copies of the saved state, so that updates leave the original intact."""
        self.restore()
        for metric, _, states in self._entries:
            for name, state in states.items():
                vars(metric)[name] = state.clone() if isinstance(state, Tensor) else list(state)

    def restore(self) -> None:
        """Reinstall the saved state."""
        for metric, attributes, _ in self._entries:
            vars(metric).update(attributes)


def find_metrics(module: nn.Module) -> list[Any]:
    """Return the `torchmetrics.Metric` instances among the submodules of `module`."""
    return list(filter(is_metric, module.modules()))


def is_metric(module: nn.Module) -> bool:
    """Return whether `module` is a `torchmetrics.Metric`."""
    # The package is slow to import, and no metric can exist before something else has imported it.
    torchmetrics = sys.modules.get("torchmetrics")
    return torchmetrics is not None and isinstance(module, torchmetrics.Metric)
