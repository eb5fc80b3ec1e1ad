"""Runs timing suites, each backend in a separate process, on a CUDA GPU if there is one.

`quick` only prints. The others replace their rows in benchmarks/results and update the docs.
`all` is every suite except `quick` and `gpu`.
"""

import argparse
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import pandas as pd

from benchmarks import report, result_store, timing_tables
from benchmarks.suites import BACKENDS, SUITES, run_suite
from keras_repsu._inspection.comparison_statistics import format_markdown


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "suites", nargs="*", choices=[*SUITES, "all"], help="suites to run; default: quick"
    )
    parser.add_argument("--backend", choices=BACKENDS, help="Keras backend; default: each in turn")
    options = parser.parse_args()
    suites = options.suites or ["quick"]
    if "all" in suites:
        suites = [suite for suite in SUITES if suite in suites or suite not in ("quick", "gpu")]
    backends = [options.backend] if options.backend else BACKENDS
    for suite in suites:
        rows = []
        for backend in ["tensorflow"] if suite.endswith("latency") else backends:
            # Before the process starts, since unpickling its task imports Keras.
            os.environ["KERAS_BACKEND"] = backend
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                rows += pool.submit(run_suite, suite, backend).result()
        if suite == "quick":
            print(format_markdown(timing_tables.build_layer_table(pd.DataFrame(rows))))
            print(format_markdown(timing_tables.build_memory_table(pd.DataFrame(rows))))
        else:
            result_store.write_rows(suite, rows, replace_by="backend")
            report.update_pages()


if __name__ == "__main__":
    main()
