"""Selects layer paths by name, glob or regex."""

import fnmatch
import re
from collections.abc import Sequence
from typing import Any

NamePatterns = str | re.Pattern[str] | Sequence[str | re.Pattern[str]]
"""A name, a path such as `"backbone/relu"`, a glob or a compiled regex; or a list of them."""

_MAX_LISTED_PATHS = 8


def is_exact_match(path: str, pattern: Any) -> bool:
    """Whether `pattern` literally equals the last components of `path`."""
    return isinstance(pattern, str) and f"/{path}".endswith(f"/{pattern}")


def to_list(patterns: Any) -> list[Any]:
    return list(patterns) if isinstance(patterns, list | tuple | set) else [patterns]


def select_paths(paths: Sequence[str], patterns: NamePatterns, argument_name: str) -> set[str]:
    """Returns the paths that match any of `patterns`. Raises if a pattern matches no path."""
    selected = set()
    for pattern in to_list(patterns):
        if isinstance(pattern, re.Pattern):
            matches = {path for path in paths if pattern.search(path)}
        elif isinstance(pattern, str):
            matches = {path for path in paths if is_exact_match(path, pattern)} or {
                path for path in paths if fnmatch.fnmatchcase(f"/{path}", f"*/{pattern}")
            }
        else:
            raise TypeError(
                f"`{argument_name}` must contain names, globs or compiled regexes. "
                f"Received: {pattern!r}"
            )
        if not matches:
            listing = ", ".join(map(repr, paths[:_MAX_LISTED_PATHS]))
            listing += ", ..." if len(paths) > _MAX_LISTED_PATHS else ""
            raise ValueError(
                f"`{argument_name}` must match one of: {listing}. Received: {pattern!r}"
            )
        selected |= matches
    return selected
