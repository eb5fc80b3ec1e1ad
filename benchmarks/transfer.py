"""Compares what to train in a pretrained ResNet-18. It resumes from its stored rows.

python -m benchmarks.transfer cifar10/    # needs KerasHub
"""

import sys

import keras

from benchmarks import report, result_store
from benchmarks.harness import get_machine_description
from examples.common.data import load_dataset
from examples.transfer_learning import (
    BATCH_SIZE,
    LEARNING_RATE_BY_MODE,
    build_classifier,
    count_trainable_weights,
    select_trainable_weights,
    train_model,
)

BACKBONE, IMAGE_SIZE, EPOCHS = "hf://timm/resnet18.a1_in1k", 64, 2
TRAINING_SIZE, VALIDATION_SIZE, TEST_SIZE = 5000, 2000, 5000
SEEDS = (0, 1, 2)


def main(source: str) -> None:
    data = load_dataset(source, IMAGE_SIZE, TRAINING_SIZE + VALIDATION_SIZE)
    evaluation_sets = {
        "validation": data.train.select_range(TRAINING_SIZE, None),
        "test": data.test.select_range(0, TEST_SIZE),
    }

    def run_trial(mode: str, learning_rate: float, seed: int) -> float:
        key = {"mode": mode, "learning_rate": float(f"{learning_rate:.2g}"), "seed": seed}
        for row in result_store.read_rows("transfer").to_dict("records"):
            if key.items() <= row.items():
                return row["validation"]
        keras.utils.clear_session()
        keras.utils.set_random_seed(seed)
        model = select_trainable_weights(
            build_classifier(BACKBONE, IMAGE_SIZE, len(data.classes)), mode
        )
        train_model(
            model,
            data.train.select_range(0, TRAINING_SIZE),
            key["learning_rate"],
            EPOCHS,
            verbose=0,
        )
        row = key | {"weights": count_trainable_weights(model)}
        for name, images in evaluation_sets.items():
            row[name] = 100 * model.evaluate(*images, batch_size=BATCH_SIZE, verbose=0)[1]
        print(row, flush=True)
        result_store.write_rows("transfer", [row | get_machine_description()])
        return row["validation"]

    for mode, default_rate in LEARNING_RATE_BY_MODE.items():
        best_rate = max(
            (default_rate / 2.5, default_rate, default_rate * 2.5),
            key=lambda learning_rate: run_trial(mode, learning_rate, SEEDS[0]),
        )
        for seed in SEEDS[1:]:
            run_trial(mode, best_rate, seed)
    report.update_pages()


if __name__ == "__main__":
    main(sys.argv[1])
