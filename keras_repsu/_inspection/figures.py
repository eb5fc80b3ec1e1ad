"""Creates the subplot grid of every plot."""

from collections.abc import Sequence
from typing import Any

_MAX_SUBPLOTS = 200


def create_subplots(titles: Sequence[str], column_count: int = 4) -> tuple[Any, list[Any]]:
    """Returns a Matplotlib figure and one subplot per title."""
    if len(titles) > _MAX_SUBPLOTS:
        raise ValueError(
            f"A figure has at most {_MAX_SUBPLOTS} subplots, but this one needs {len(titles)}. "
            "Select fewer layers with `where`."
        )
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError(
            "Plots require Matplotlib. Install keras_repsu's `plots` extra."
        ) from error
    column_count = min(column_count, len(titles))
    row_count = -(-len(titles) // column_count)
    figure = pyplot.figure(figsize=(3.4 * column_count, 2.6 * row_count), layout="constrained")
    axes = [figure.add_subplot(row_count, column_count, index + 1) for index in range(len(titles))]
    for subplot, title in zip(axes, titles, strict=True):
        subplot.set_title(title, fontsize="medium", parse_math=False)
    return figure, axes
