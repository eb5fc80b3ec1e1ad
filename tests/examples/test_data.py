"""The examples' data loader, on common image formats and directory layouts."""

import numpy as np
import pytest
from PIL import Image

from examples.common import data
from tests.utils import require_backend

pytestmark = require_backend("torch")
RAMP = np.uint8(np.add.outer(np.arange(8) * 20, np.arange(8) * 10))


def create_class_directories(
    root, save=lambda image, stem: image.convert("RGB").save(f"{stem}.png")
):
    for name, image in (("cañon é", RAMP), ("dog", 255 - RAMP)):
        (root / name).mkdir(parents=True)
        for index in range(5):
            save(Image.fromarray(image), root / name / f"photo {index}")
    return str(root)


def save_with_exif_rotation(image, stem):
    exif = Image.Exif()
    exif[0x0112] = 6  # Orientation: rotate 90 degrees clockwise
    image.rotate(90).save(f"{stem}.png", exif=exif)


@pytest.mark.parametrize(
    ("save", "tolerance"),
    [
        (lambda image, stem: image.save(f"{stem}.png"), 0),
        (lambda image, stem: image.convert("RGBA").save(f"{stem}.PNG"), 0),
        (lambda image, stem: image.convert("P").save(f"{stem}.gif"), 0),
        (lambda image, stem: image.convert("CMYK").save(f"{stem}.JPG", quality=100), 2),
        (save_with_exif_rotation, 0),
    ],
    ids=["gray", "rgba", "palette", "cmyk", "exif"],
)
def test_image_format_and_unrelated_files_do_not_change_data(save, tolerance, tmp_path):
    source = create_class_directories(tmp_path, save)
    for unrelated_file in (
        ".DS_Store",
        "notes.txt",
        "dog/Thumbs.db",
        "dog/._a.png",
        "__MACOSX/dog/a.png",
    ):
        (tmp_path / unrelated_file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / unrelated_file).write_text("not an image")
    dataset = data.load_dataset(source, 8)
    assert dataset.classes == ["cañon é", "dog"]
    assert (len(dataset.train.labels), len(dataset.test.labels)) == (8, 2)
    for pixels, labels in dataset[:2]:
        expected = np.stack([RAMP, 255 - RAMP])[labels, ..., None].repeat(3, -1)
        np.testing.assert_allclose(pixels, expected, atol=tolerance)


def test_train_and_validation_directories_are_separate_splits(tmp_path):
    create_class_directories(tmp_path / "Train")
    create_class_directories(
        tmp_path / "val", lambda image, stem: image.point(lambda _: 7).save(f"{stem}.png")
    )
    dataset = data.load_dataset(str(tmp_path), 4, max_images=6, mode="L")
    assert dataset.train.pixels.shape == (6, 4, 4, 1)
    np.testing.assert_array_equal(dataset.test.pixels, np.full((6, 4, 4, 1), 7))
    assert not (dataset.train.pixels == 7).all(axis=(1, 2, 3)).any()


def test_loads_npz_file(tmp_path):
    x, labels = np.stack([RAMP, 255 - RAMP]), np.array([[9], [4]])
    np.savez(tmp_path / "a.npz", x_train=x, y_train=labels, x_test=x[:1], y_test=labels[:1])
    dataset = data.load_dataset(str(tmp_path / "a.npz"), 8, mode="L")
    assert dataset.classes[dataset.test.labels[0]] == "9"
    np.testing.assert_array_equal(dataset.test.pixels[0, ..., 0], RAMP)


@pytest.mark.filterwarnings("ignore")
def test_loads_tensorflow_dataset(tmp_path, monkeypatch):
    import tensorflow_datasets as tfds

    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))

    class Ramps(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")
        code_path = tmp_path / "ramps.py"

        def _info(self):
            label = tfds.features.ClassLabel(names=["up", "down"])
            features = tfds.features.FeaturesDict({"x": tfds.features.Image(), "y": label})
            return tfds.core.DatasetInfo(
                builder=self, features=features, supervised_keys=("x", "y")
            )

        def _split_generators(self, downloads):
            return {"train": self._generate_examples(6), "test": self._generate_examples(2)}

        def _generate_examples(self, count):
            images = np.stack([RAMP, 255 - RAMP])[..., None].repeat(3, -1)
            return ((index, {"x": images[index % 2], "y": index % 2}) for index in range(count))

    dataset = data.load_dataset("ramps", 8, max_images=4)
    assert (len(dataset.train.labels), len(dataset.test.labels)) == (4, 2)
    assert dataset.classes == ["up", "down"]
    np.testing.assert_array_equal(dataset.train.pixels[:, 0, 0, 0], 255 * dataset.train.labels)
    with pytest.raises(SystemExit, match="'fotos' is not a directory"):
        data.load_dataset("fotos", 12)


def test_invalid_source_error_names_cause(tmp_path):
    source = create_class_directories(tmp_path)
    with pytest.raises(SystemExit, match="two or more class directories"):
        data.load_dataset(f"{source}/dog", 8)
    with pytest.raises(SystemExit, match="Lower --limit or --size"):
        data.load_dataset(source, 100_000)
    Image.fromarray(np.uint16(RAMP)).save(tmp_path / "dog/invalid.png")
    with pytest.raises(SystemExit, match=r"invalid\.png' must have 8 bits"):
        data.load_dataset(source, 8)
    (tmp_path / "dog/invalid.png").write_text("truncated")
    with pytest.raises(SystemExit, match=r"invalid\.png' can't be read"):
        data.load_dataset(source, 8)
