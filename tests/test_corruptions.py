"""Regenerated corruptions against the output of the original recipe."""

import numpy as np
import pandas as pd
import pytest

from clipartt_nb.data.corruptions import CORRUPTIONS, corrupt
from clipartt_nb.data.imageset import ImageSet
from clipartt_nb.files import Storage

DETERMINISTIC = [
    "defocus_blur",
    "zoom_blur",
    "brightness",
    "contrast",
    "pixelate",
    "jpeg_compression",
]
# Grey levels. These draw one overlay, cloud or direction for each image, so 500 images are noisy.
SAMPLING_NOISE = {
    "frost": 3.0,
    "fog": 1.0,
    "snow": 0.4,
    "elastic_transform": 0.4,
    "motion_blur": 0.3,
}


def unlabelled(images):
    return ImageSet(images, np.zeros(len(images), int), np.arange(len(images)), ("thing",))


@pytest.mark.parametrize("name", DETERMINISTIC)
def test_deterministic_corruptions_match_pixel_for_pixel(name, shared, storage):
    reference = np.load(shared / "reference" / "corruptions_exact.npz")
    clean = unlabelled(reference["clean"])
    ours = np.stack([corrupt(clean, name, severity, storage).images for severity in range(1, 6)])
    difference = np.abs(ours.astype(int) - reference[name])
    assert difference.max() <= 1 and difference.mean() < 0.005  # truncation of a rounding error


@pytest.mark.parametrize("name", CORRUPTIONS)
def test_statistics_match(name, shared):
    clean = np.load(shared / "data" / "cifar10_test.npz")["images"][:500]
    statistics = pd.read_csv(shared / "reference" / "corruption_statistics.csv", index_col=[0, 1])
    for severity in range(1, 6):
        images = corrupt(unlabelled(clean), name, severity, Storage(shared / "data")).images
        change, steps = images.astype(float) - clean, np.diff(images.astype(float), axis=2)
        ours = [change.mean(), np.abs(change).mean(), np.abs(steps).mean()]
        expected = statistics.loc[name, severity].tolist()
        assert ours == pytest.approx(expected, abs=SAMPLING_NOISE.get(name, 0.15))


@pytest.mark.parametrize("name", [name for name in CORRUPTIONS if name != "frost"])
def test_an_image_is_corrupted_the_same_in_any_company(name, sample, storage):
    rows = np.array([5, 2])
    alone = corrupt(sample.take(rows), name, 3, storage).images
    assert np.array_equal(alone, corrupt(sample, name, 3, storage).images[rows])
    assert not np.array_equal(alone, sample.images[rows])
