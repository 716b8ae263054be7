"""Normalization of command lines that Hydra's parser would reject."""

import re

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from lightning_qn.cli.hydra_internals import parse_arguments

_FREE_TEXT_KEY = re.compile(
    r"path$|dir$|^data\.(target|ignore|categorical|numeric|missing_values|id_column|sheet)$"
)
_MULTIRUN_OVERRIDE = re.compile(r"(sweep|launcher)=(?!null$)")


def normalize_arguments(arguments: list[str]) -> list[str]:
    """Move flags such as `-m` before the overrides, and quote values that Hydra cannot parse.

    `--multirun` is added if an override selects a sweeper or a launcher.
    """
    options = parse_arguments(arguments)
    flags = list(arguments)
    for override in options.overrides:
        flags.remove(override)
    is_multirun = options.multirun or any(map(_MULTIRUN_OVERRIDE.match, options.overrides))
    if is_multirun and not options.multirun:
        flags.append("--multirun")
    return [*flags, *(_quote_override(override, is_multirun) for override in options.overrides)]


def _quote_override(override: str, is_multirun: bool) -> str:
    """Quote a path, a column name or a non-ASCII value, unless it is valid as it is."""
    key, _, value = override.partition("=")
    if value.isascii() and not _FREE_TEXT_KEY.search(key):
        return override
    if _is_valid_override(override, is_multirun):
        return override
    if list_match := re.fullmatch(r"\[(.*)\]", value):
        items = [_quote_text(item.strip()) for item in list_match[1].split(",")]
        return f"{key}=[{','.join(items)}]"
    choices = value.split(",") if is_multirun else [value]
    return f"{key}={','.join(map(_quote_text, choices))}"


def _is_valid_override(override: str, is_multirun: bool) -> bool:
    try:
        parsed = OverridesParser.create().parse_override(override)
    except HydraException:
        return False
    return is_multirun or not parsed.is_sweep_override()


def _quote_text(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()
