"""Incremental output of results as Markdown tables."""

import os
import platform
from statistics import geometric_mean

import torch


def print_header(title: str, columns: list[str]) -> None:
    machine = f"{platform.machine()}, {os.cpu_count()} cores, torch {torch.__version__}"
    print(f"\n{title} ({machine})\n")
    print_row(*columns)
    print_row(*["---"] * len(columns))


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(_format_cell, cells)), "|", flush=True)


def print_speedup_summary(speedups: list[float]) -> None:
    mean, minimum = geometric_mean(speedups), min(speedups)
    print(f"\nSpeedup: geometric mean {mean:.1f}x, minimum {minimum:.1f}x.")


def _format_cell(cell: object) -> str:
    """Format a float with at least three digits, and any other value with `str`."""
    if not isinstance(cell, float):
        return str(cell)
    for limit, decimal_count in [(1, 3), (10, 2), (100, 1)]:
        if abs(cell) < limit:
            return f"{cell:,.{decimal_count}f}"
    return f"{cell:,.0f}"
