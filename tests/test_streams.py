"""TDA and TAEA on synthetic features, and fed from Python."""

import numpy as np
import pytest
import torch
from torch.nn.functional import normalize
from torch.testing import assert_close

from clipartt_nb import Classifier
from clipartt_nb.engine.cache import Cache
from clipartt_nb.engine.task import Batch, Task, load_engine
from clipartt_nb.methods.taea import Taea
from clipartt_nb.methods.tda import Tda


def shifted(seed, length=120, classes=4, dim=32):
    """Tight clusters of images that zero-shot often mistakes, their sentences, and the truth."""
    torch.manual_seed(seed)
    text, look = torch.eye(dim)[:classes], torch.eye(dim)[classes : 2 * classes]
    labels = torch.randint(classes, [length])
    features = look[labels] + 0.03 * text[labels] + 0.02 * torch.randn(length, dim)
    return normalize(features), text, labels


def errors(logits, labels):
    return (logits.argmax(dim=1) != labels).sum()


@pytest.mark.parametrize("method", [Tda(), Taea(shots=3)], ids=["tda", "taea"])
@pytest.mark.parametrize("seed", range(3))
def test_cuts_do_not_matter_and_the_future_is_unseen(method, seed, device):
    features, text, labels = (part.to(device) for part in shifted(seed))
    whole = method.run(features, text)
    assert errors(whole, labels) < errors(features @ text.T, labels)
    for size in (1, 29, 30, 31):
        stream = method.start(text, 120)
        assert_close(torch.cat([stream.feed(part) for part in features.split(size)]), whole)
    for known in (20, 70):
        other = torch.cat([features[:known], features[known:].roll(1, dims=1)])
        assert_close(method.run(other, text)[:known], whole[:known])


def test_taeas_terms_add_up():
    features, text, _ = shifted(0)
    clip, both = 100 * features @ text.T, Taea().run(features, text)
    negative = Taea(adapter=False).run(features, text) - clip
    adapter = Taea(negative_cache=False).run(features, text) - clip
    assert negative.max() <= 0 and negative.min() < -0.1
    assert not adapter[:30].any() and adapter[30:].max(dim=1).values.min() > 1
    assert_close(both, clip + negative + adapter)
    assert_close(Taea(gamma=0.3).run(features, text), clip + negative + adapter / 2)
    assert torch.equal(Taea(warm_up=30).start(text, None).feed(features), both)
    rescored = Taea(rescore=True).run(features, text)
    assert torch.equal(rescored[30:], both[30:]) and (rescored != both)[:30].all()


@pytest.mark.parametrize(
    "reading",
    [{}, {"keys": "all"}, {"keys": "class"}, {"gate": "vector"}, {"selection": "entropy"}],
)
def test_training_lowers_the_adapters_loss(reading):
    features, text, _ = shifted(0)
    losses = []
    for epochs in (0, 5):
        stream = Taea(epochs=epochs, shots=3, learning_rate=0.05, **reading).start(text, 120)
        with torch.inference_mode():
            stream.feed(features)
        logits = features[stream.adapter.rows] @ stream.adapter.class_features.T
        losses.append(-logits.log_softmax(dim=2).diagonal(dim1=0, dim2=2).mean())
    assert losses[1] < losses[0]


def test_taea_with_too_few_images_or_no_length():
    features, text, _ = shifted(0, length=8)
    with pytest.warns(UserWarning, match="adapter is left out"):
        assert torch.equal(Taea().run(features, text), Taea(adapter=False).run(features, text))
    with pytest.raises(ValueError, match="needs the length of the stream"):
        Taea().start(text, None)


def test_a_given_setting_beats_the_preset():
    method = Tda(alpha=2).for_dataset("eurosat-val")
    assert (method.alpha, method.beta) == (2, 8)
    assert [Taea().for_dataset(name).views for name in ("imagenet", "imagenet-r")] == [1, 64]


@pytest.mark.parametrize(("method", "views"), [("tda", 1), ("taea", 1), ("tda", 20)])
def test_images_fed_one_at_a_time(method, views, tiny, sample):
    classifier = Classifier("cat,dog,ship", method, tiny, "fp32", seed=None, views=views)
    feed, images = classifier.stream(length=12), sample.images[:12]
    logits = torch.cat([feed(image) for image in images])
    assert_close(logits, classifier.logits(images), atol=1e-3, rtol=0)


def test_a_sorted_set_is_shuffled_and_comes_back_in_order(tiny, sample):
    def logits(seed, **settings):
        return Classifier(sample.classes, "tda", tiny, "fp32", seed=seed, **settings).logits(
            sample.images
        )

    assert not torch.allclose(logits(0), logits(None))
    no_caches = {"capacity": 0, "negative_cache": False}
    assert_close(logits(0, **no_caches), logits(None, **no_caches))


def test_the_baseline_has_the_same_views_and_they_are_cached(tiny, sample, tmp_path):
    task = Task(load_engine(tiny), sample.classes, cache=Cache(tmp_path))
    batch, method = Batch(task, sample.images[:2]), Tda(views=20, capacity=0, negative_cache=False)
    logits = method(batch)
    assert_close(batch.zero_shot_logits.cpu(), logits)
    assert not np.allclose(Batch(task, sample.images[:2]).zero_shot_logits.cpu(), logits)
    task.engine.frozen_tower = None  # encoding again would fail
    assert torch.equal(method(Batch(task, sample.images[:2])), logits)
