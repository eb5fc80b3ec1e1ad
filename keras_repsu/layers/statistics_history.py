"""Finds the running statistics that a call used, when a backward pass recomputes the call."""

from collections import deque

from keras import ops

from keras_repsu._types import Tensor, Tensors

MAX_CALL_COUNT = 256
"""The maximum number of calls of one layer between a call and its recomputation."""


class StatisticsHistory:
    """A layer may be called again before its backward pass, which moves the statistics on.

    A recomputation sees the same batch as the original call, so the batch identifies the call.
    """

    def __init__(self) -> None:
        self._entries: deque[tuple[object, list[Tensor]]] = deque(maxlen=MAX_CALL_COUNT)

    def append(self, context: object, totals: Tensors, statistics: Tensors) -> None:
        self._entries.appendleft((context, [*_get_fingerprint(totals), *statistics.values()]))

    def find(self, context: object, totals: Tensors, current: Tensors) -> Tensors:
        """The statistics of the latest call with the nearest batch; without any, `current`."""
        scalars = [s for key, entry in self._entries if key == context for s in entry]
        if not scalars:
            return current
        fingerprint = ops.stack(_get_fingerprint(totals))
        table = ops.reshape(ops.stack(scalars), (-1, fingerprint.shape[0] + len(current)))
        distances = ops.sum(ops.abs(table[:, : -len(current)] - fingerprint), axis=1)
        index = ops.argmin(ops.nan_to_num(distances, nan=float("inf")))
        statistics = ops.take(table[:, -len(current) :], index, axis=0)
        return {name: statistics[column] for column, name in enumerate(current)}


def _get_fingerprint(totals: Tensors) -> list[Tensor]:
    return [totals["mean"], totals["square_sum"]]
