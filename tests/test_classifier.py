"""The Python front door, on a tiny random CLIP."""

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch.testing import assert_close
from torch.utils.data import TensorDataset

from clipartt_nb import Classifier
from clipartt_nb.methods.protocol import Method

CLASSES = ["cat", "pickup_truck", "ship", "None", "rocket"]


@pytest.fixture
def classifier(tiny):
    def make(method="zero-shot", classes=CLASSES, **settings):
        return Classifier(classes, method, tiny, "fp32", **settings)

    return make


@pytest.fixture
def folder(tmp_path, sample):
    for index, image in enumerate(sample.images[:6]):
        path = tmp_path / "photos" / "ab"[index // 3] / f"{index % 3}.PNG"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(path)
    return tmp_path / "photos"


def test_every_input_form_gives_the_same_logits(classifier, sample, folder):
    array, paths = sample.images[:6], sorted(folder.rglob("*.PNG"))
    tensor = torch.from_numpy(array).permute(0, 3, 1, 2)
    forms = [
        folder,
        str(folder),
        paths,
        iter(paths),
        pd.Series(paths, index=range(10, 16)),
        [Image.fromarray(image) for image in array],
        tensor,
        TensorDataset(tensor / 255, torch.arange(6)),
    ]
    adapter = classifier("clipartt", steps=2)
    expected = adapter.logits(array)
    for form in forms:
        assert_close(adapter.logits(form), expected, atol=0, rtol=0)


def test_shuffled_batches_come_back_in_input_order(classifier, sample):
    whole = classifier().logits(sample.images)
    assert_close(classifier(batch_size=5).logits(sample.images), whole, atol=1e-4, rtol=0)


def test_predict_reports_both_labels_in_the_users_spelling(classifier, sample):
    adapter = classifier("clipartt", learning_rate=0.05)
    frame, logits = adapter.predict(sample.images), adapter.logits(sample.images)
    assert list(frame.columns) == ["label", "confidence", "zero_shot_label"]
    assert frame["label"].tolist() == [CLASSES[index] for index in logits.argmax(dim=1)]
    assert frame["confidence"].tolist() == logits.softmax(dim=1).max(dim=1).values.tolist()
    assert (
        frame["zero_shot_label"].tolist() == classifier().predict(sample.images)["label"].tolist()
    )
    assert (frame["label"] != frame["zero_shot_label"]).any()


def test_bad_files_are_listed_and_rows_stay_aligned(classifier, folder):
    clean = classifier().predict(folder)
    (folder / "a" / "1.broken.jpg").write_text("<html>")
    (folder / "notes.pdf").write_text("")
    (folder / "._0.jpg").write_text("")
    (folder / ".ipynb_checkpoints").symlink_to(folder / "a")
    (folder / "b" / "loop").symlink_to(folder)
    with pytest.warns(UserWarning, match="skipped 2 file"):
        frame = classifier().predict(folder)
    assert set(frame.attrs["skipped"]) == {"a/1.broken.jpg", "notes.pdf"}
    assert frame["path"].tolist() == [f"{sub}/{n}.PNG" for sub in "ab" for n in range(3)]
    pd.testing.assert_frame_equal(frame.reset_index(drop=True), clean)
    with pytest.raises(ValueError, match="cannot read .*broken.jpg"):
        classifier().logits(sorted((folder / "a").iterdir()))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_adapts_where_gradients_are_off(mode, classifier, sample):
    expected = classifier("tent", steps=2).logits(sample.images)
    with mode():
        assert torch.equal(classifier("tent", steps=2).logits(sample.images), expected)


@pytest.mark.parametrize("copies", [1, 5])
def test_clipartt_with_one_caption_is_zero_shot(copies, classifier, sample):
    images = sample.images[[0] * copies]
    with pytest.warns(UserWarning, match="only one caption"):
        logits = classifier("clipartt").logits(images)
    assert_close(logits, classifier().logits(images), atol=1e-4, rtol=0)


@pytest.mark.filterwarnings("ignore:.*only one caption")
def test_two_classes_lower_top_k(classifier, sample):
    with pytest.warns(UserWarning, match="top_k is lowered to 1"):
        logits = classifier("clipartt", "cat,ship").logits(sample.images)
    assert torch.equal(logits, classifier("clipartt", "cat,ship", top_k=1).logits(sample.images))


def test_small_batches_get_a_warning(classifier, sample):
    with pytest.warns(UserWarning, match="batches of 32 images or fewer"):
        classifier("clipartt", steps=1).logits(sample.images)


def test_a_resnet_does_not_adapt_to_one_image(tiny_resnet, sample):
    tent, zero_shot = (Classifier(CLASSES, name, tiny_resnet) for name in ("tent", "zero-shot"))
    with pytest.warns(UserWarning, match="no batch statistics"):
        assert torch.equal(tent.logits(sample.images[:1]), zero_shot.logits(sample.images[:1]))


def test_lame_with_no_neighbours_is_zero_shot(classifier, sample):
    lame, zero_shot = (classifier(name).logits(sample.images[:1]) for name in ("lame", "zero-shot"))
    assert_close(lame.softmax(dim=1), zero_shot.softmax(dim=1))


def test_a_method_of_ones_own(classifier, sample):
    class Scaled(Method):
        name = "scaled"
        temperature: float = 2

        def predict(self, batch):
            return batch.zero_shot_logits / self.temperature

    zero_shot = classifier().logits(sample.images)
    assert_close(classifier(Scaled(), temperature=3).logits(sample.images), zero_shot / 3)
    with pytest.raises(ValueError, match="scaled gave logits that are not finite"):
        classifier(Scaled(temperature=0)).logits(sample.images)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"classes": ["cat"]}, "at least two classes"),
        ({"classes": ["café", "Cafe\u0301"]}, "the same to CLIP"),
        ({"method": "clipart"}, "did you mean 'clipartt'"),
        ({"method": "clipartt", "topk": 2}, "did you mean 'top_k'"),
        ({"method": "tent", "steps": -1}, "steps: Input should be greater"),
        ({"templates": "a photo"}, "needs {}"),
        ({"precision": "fp8"}, "unknown precision"),
    ],
)
def test_mistakes_are_named_before_the_model_loads(arguments, message):
    with pytest.raises(ValueError, match=message):
        Classifier(**{"classes": CLASSES, "backbone": "would not load"} | arguments)


@pytest.mark.parametrize(
    ("images", "message"),
    [
        ([], "no images"),
        ("absent", "no such folder"),
        (np.zeros((8, 8, 3), np.uint8), "put one image in a list"),
        (np.zeros((2, 3, 8, 8), np.uint8), "an image array must be"),
        (-torch.ones(2, 3, 8, 8), "not normalised"),
    ],
)
def test_unusable_images(images, message, classifier):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        classifier().logits(images)
