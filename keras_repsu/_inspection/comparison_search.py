"""The order of a comparison's trials: the learning-rate search, then the seeds."""

import math
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from keras_repsu._inspection.comparison_store import Row, TrialStore

_SEARCH_FACTOR, _MAX_SEARCH_STEPS = 2, 12


class Trial(NamedTuple):
    """One training run. The fields are the key columns of rows.csv."""

    stage: str  # "search"; otherwise the split that is reported, "validation" or "test"
    case: str
    activation: str
    rate: float
    seed: int


def get_rank_key(row: Row, mode: str) -> tuple[float, float]:
    """Orders search rows from worst to best. The loss breaks a tie in a saturated metric."""
    score = row["validation"] if mode == "max" else -row["validation"]
    loss = row.get("validation_loss", math.nan)
    return (
        score if math.isfinite(score) else -math.inf,
        -loss if math.isfinite(loss) else -math.inf,
    )


@dataclass
class TrialRunner:
    """Calls `run_trial` for each trial that has no row in `store`, and stores what it returns."""

    store: TrialStore
    run_trial: Callable[[Trial], Row]
    mode: str = "max"
    verbose: bool = True

    def select_learning_rate(
        self, case: str, activation: str, learning_rate: float | Sequence[float]
    ) -> float:
        """Returns the best of a sequence, or searches outward from a number, on seed 0."""

        def evaluate_rate(rate: float) -> tuple[float, float]:
            row = self._get_row(Trial("search", case, activation, rate, 0))
            return get_rank_key(row, self.mode)

        if isinstance(learning_rate, Sequence):
            rates = sorted(set(learning_rate))
            return max(rates, key=evaluate_rate) if len(rates) > 1 else rates[0]

        # The grid grows until its best rate has a worse one on each side.
        scores: dict[float, tuple[float, float]] = {}
        best_rate = learning_rate
        for _ in range(_MAX_SEARCH_STEPS):
            center = best_rate
            for rate in (center, center / _SEARCH_FACTOR, center * _SEARCH_FACTOR):
                scores[rate] = evaluate_rate(rate)
            best_rate = max(sorted(scores), key=scores.__getitem__)  # Diverged runs tie: go lower.
            if best_rate == center:
                return best_rate
        warnings.warn(
            f"The learning-rate search for {activation!r} found no optimum within "
            f"{_MAX_SEARCH_STEPS} steps of {learning_rate:g}, and uses {best_rate:g}.",
            stacklevel=2,
        )
        return best_rate

    def run_seeds(
        self, stage: str, activation: str, rate_by_case: Mapping[str, float], seed_count: int
    ) -> list[Row]:
        return [
            self._get_row(Trial(stage, case, activation, rate, seed))
            for seed in range(seed_count)
            for case, rate in rate_by_case.items()
        ]

    def _get_row(self, trial: Trial) -> Row:
        trial = trial._replace(rate=float(f"{trial.rate:.6g}"))  # as stored in rows.csv
        if row := self.store.find_row(trial._asdict()):
            return row
        if self.verbose:
            print(
                f"{trial.stage}: {trial.case}, {trial.activation}, "
                f"learning rate {trial.rate}, seed {trial.seed}",
                flush=True,
            )
        start_time = time.perf_counter()
        row = trial._asdict() | self.run_trial(trial)
        row["seconds"] = round(time.perf_counter() - start_time, 1)
        self.store.append_row(row)
        if self.verbose:
            split = "validation" if trial.stage == "search" else trial.stage
            outcome = "diverged" if math.isnan(row[split]) else f"{split} score {row[split]:.5g}"
            print(f"  {outcome} after {row['seconds']} s", flush=True)
        return row
