"""Accuracy after int8 quantization, and each uncertainty score's AUROC on corrupted images.

KERAS_BACKEND=tensorflow python -m benchmarks.accuracy mnist.npz cifar10/
"""

import sys
from collections.abc import Iterator

import numpy as np
from scipy.special import softmax
from sklearn.metrics import roc_auc_score

import keras_repsu
from benchmarks import report, result_store, tflite
from benchmarks.harness import get_machine_description
from benchmarks.trained_models import VARIANTS, Task, load_or_train_model, load_task
from examples.common.corruptions import CORRUPTIONS, corrupt_images
from keras_repsu._inspection.uncertainty import SCORES

CALIBRATION_SIZE, SEEDS = 300, (0, 1, 2)


def measure_int8_accuracy(task: Task) -> Iterator[result_store.Row]:
    for variant in VARIANTS:
        row = tflite.measure_accuracy(
            load_or_train_model(task, variant), task.train.pixels[:CALIBRATION_SIZE], *task.test
        )
        print(task.name, variant, row, flush=True)
        yield {"data": task.name, "layer": variant} | row


def measure_uncertainty_auroc(task: Task) -> Iterator[result_store.Row]:
    images = {kind: corrupt_images(task.test.pixels, kind) for kind in CORRUPTIONS}
    images["clean"] = task.test.pixels
    for seed in SEEDS:
        model, scores = load_or_train_model(task, "GatedPASA", seed), {}
        for score in SCORES:
            scoring_model = keras_repsu.uncertainty_model(model, score)
            results = {
                kind: scoring_model.predict(x, batch_size=250, verbose=0)
                for kind, x in images.items()
            }
            scores[score] = {kind: result["uncertainty"] for kind, result in results.items()}
        logits = {kind: result["predictions"] for kind, result in results.items()}
        scores["max softmax"] = {kind: -softmax(y, axis=1).max(1) for kind, y in logits.items()}
        is_misclassified = logits["clean"].argmax(1) != task.test.labels
        for score, by_kind in scores.items():
            clean = by_kind["clean"]
            row = {"score": score, "seed": seed, "mistakes": roc_auc_score(is_misclassified, clean)}
            for kind in CORRUPTIONS:
                is_corrupted = np.repeat([False, True], len(clean))
                row[kind] = roc_auc_score(is_corrupted, np.concatenate([clean, by_kind[kind]]))
            yield row


def main(mnist_source: str, cifar_source: str) -> None:
    mnist, cifar = load_task("MNIST", mnist_source), load_task("CIFAR-10", cifar_source)
    row_iterators = {
        "uncertainty": [measure_uncertainty_auroc(cifar)],
        "int8": [measure_int8_accuracy(mnist), measure_int8_accuracy(cifar)],
    }
    for suite, parts in row_iterators.items():
        result_store.write_rows(
            suite, [row | get_machine_description() for part in parts for row in part], "backend"
        )
    report.update_pages()


if __name__ == "__main__":
    main(*sys.argv[1:])
