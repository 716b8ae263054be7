"""What the analysis of loss terms needs to know about a module and its training loaders."""

from collections.abc import Mapping, Sequence
from typing import Any

from lightning.fabric.utilities.data import sized_len

from lightning_qn.replay.padding import is_padding_batch
from lightning_qn.replay.terms.sources import BatchSource
from lightning_qn.trainer import internals


def overrides_batch_weight(module: Any) -> bool:
    """Return whether the user has replaced `QuasiNewtonMixin.batch_weight`."""
    return getattr(module.batch_weight, "__qualname__", "") != "QuasiNewtonMixin.batch_weight"


class SourceTracker:
    """Tells which loader each part of a batch comes from, and which parts are repeats."""

    def __init__(self) -> None:
        self._stream_lengths: dict[int, int] = {}  # of the loaders that have ended in this epoch

    def describe_sources(
        self, combined_loader: Any, batch: Any, batch_index: int, window_index: int
    ) -> list[BatchSource]:
        """Return each loader's part of `batch`, or nothing if a hook has changed its structure.

        Call it for every batch, so that it sees when a loader without a length ends.

        Args:
            combined_loader: The `CombinedLoader` that the batch comes from.
            batch: The batch, as the training step gets it.
            batch_index: Its index in the epoch.
            window_index: Its index in the window.
        """
        loaders = combined_loader.flattened
        if len(loaders) == 1:
            return [BatchSource(batch, _get_batch_size(loaders[0]))]
        self._update_stream_lengths(combined_loader, batch_index)
        try:
            parts = _match_parts(combined_loader.iterables, batch, loaders)
        except (LookupError, TypeError):
            return []
        sources = []
        for loader, part in parts:
            length = sized_len(loader) or self._stream_lengths.get(id(loader))
            is_cycled = length is not None and window_index >= length
            is_padding = is_padding_batch(loader, batch_index % length if length else batch_index)
            sources.append(BatchSource(part, _get_batch_size(loader), is_cycled or is_padding))
        return sources

    def _update_stream_lengths(self, combined_loader: Any, batch_index: int) -> None:
        if batch_index == 0:
            self._stream_lengths.clear()
        fetched_count, has_ended = internals.get_cycling_progress(combined_loader)
        # A loader ends when its first batch is fetched again, or else with the whole epoch.
        length = fetched_count if all(has_ended) else fetched_count - 1
        for loader, has_loader_ended in zip(combined_loader.flattened, has_ended, strict=False):
            if has_loader_ended:
                self._stream_lengths.setdefault(id(loader), length)


def _match_parts(iterables: Any, batch: Any, loaders: Sequence[Any]) -> list[tuple[Any, Any]]:
    """Return each loader in the nested collection `iterables`, with its counterpart in `batch`."""
    if any(iterables is loader for loader in loaders):
        return [(iterables, batch)]
    if not isinstance(batch, Mapping | Sequence) or len(batch) != len(iterables):
        raise TypeError(f"batch must have the structure of the loaders, got {type(batch)}.")
    keys = iterables if isinstance(iterables, Mapping) else range(len(iterables))
    return [pair for key in keys for pair in _match_parts(iterables[key], batch[key], loaders)]


def _get_batch_size(loader: Any) -> int | None:
    for owner in (loader, getattr(loader, "batch_sampler", None)):
        if isinstance(batch_size := getattr(owner, "batch_size", None), int):
            return batch_size
    return None
