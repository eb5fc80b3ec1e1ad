"""TensorBoard's framework-independent summary writer, which it marks as experimental."""

from typing import Any


def create_writer(log_directory: str) -> Any:
    """Returns an object with `add_scalar(tag, value, step)`, `flush()` and `close()`."""
    from tensorboard.summary import Writer

    return Writer(log_directory)
