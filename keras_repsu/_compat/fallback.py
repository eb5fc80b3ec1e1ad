"""What happens when an upstream release moves a private API."""

import functools
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

UPSTREAM_ERRORS = (AttributeError, ImportError, TypeError)


def fall_back_to[Function: Callable[..., Any]](default: Any) -> Callable[[Function], Function]:
    """Decorates a function to return `default`, the safe answer, if its API has changed."""

    def decorate(function: Function) -> Any:
        @functools.wraps(function)
        def call_or_fall_back(*args: Any, **kwargs: Any) -> Any:
            try:
                return function(*args, **kwargs)
            except UPSTREAM_ERRORS:
                return default

        return call_or_fall_back

    return decorate


def iterate_callers() -> Iterator[tuple[str, str]]:
    """The module and the qualified name of each function on the stack, the innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame.f_globals.get("__name__", ""), frame.f_code.co_qualname
        frame = frame.f_back
