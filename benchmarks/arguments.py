"""Command-line and logging setup shared by the benchmarks."""

import argparse
import logging
import warnings


def make_device_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    return parser


def suppress_messages() -> None:
    """Hide info logs and warnings, but raise an error if `qn_compile` falls back to eager mode."""
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    warnings.filterwarnings("error", "qn_compile")
