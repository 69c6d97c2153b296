"""Row selection and Markdown output, shared by the benchmarks' command lines."""

import fnmatch
from collections.abc import Iterable, Mapping, Sequence

from tabulate import tabulate


def matches_any(name: str, patterns: Iterable[str]) -> bool:
    """Returns whether a glob in `patterns` matches `name` or its leading "/"-separated parts."""
    return any(fnmatch.fnmatchcase(name, glob) for x in patterns for glob in (x, f"{x}/*"))


def format_table(rows: Sequence[Mapping[str, object]]) -> str:
    """Returns a Markdown table with one column for each key in `rows`."""
    return tabulate(rows, headers="keys", tablefmt="github", disable_numparse=True)


def format_line(row: Mapping[str, object]) -> str:
    """Returns the nonempty cells of `row` on one line, for progress output."""
    return " | ".join(f"{column}: {cell}" for column, cell in row.items() if cell != "")


def format_error(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
