"""Temporary replacement of an object's attributes."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any


@contextmanager
def patch_attributes(target: object, **attributes: Any) -> Iterator[None]:
    """Set instance attributes of `target` inside the context, bypassing its `__setattr__`."""
    namespace = vars(target)
    originals = {name: namespace[name] for name in attributes if name in namespace}
    namespace.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del namespace[name]
        namespace.update(originals)


def wrap_methods(target: object, **wrappers: Callable[..., Any]) -> AbstractContextManager[None]:
    """Replace methods of `target` by wrappers that take the original as their first argument."""
    methods = {name: partial(wrapper, getattr(target, name)) for name, wrapper in wrappers.items()}
    return patch_attributes(target, **methods)


def noop(*args: Any, **kwargs: Any) -> None:
    """Accept any arguments and do nothing."""
