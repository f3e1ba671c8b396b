"""`auto` and its rivals: on made-up clusters, a tiny random CLIP, and real images."""

import csv
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn.functional import normalize
from torch.testing import assert_close

from clipartt_nb import Classifier
from clipartt_nb.cli import main
from clipartt_nb.clip.scoring import nearest_neighbours
from clipartt_nb.data.catalog import Split, load_split
from clipartt_nb.data.sample import load_sample
from clipartt_nb.engine.image_tower import ImageTower
from clipartt_nb.engine.task import Batch, Task, load_engine
from clipartt_nb.files import Storage
from clipartt_nb.methods import auto
from clipartt_nb.methods.auto import Auto
from clipartt_nb.methods.mint import Mint
from clipartt_nb.methods.stata import StatA

CLASSES = ["cat", "dog", "ship", "frog", "rocket"]
TUNED = {"checks": False, "steps": 3, "learning_rate": 0.02}


@pytest.fixture(scope="module")
def images():
    return load_sample(crops_per_class=8).images


def clusters(tiny, sizes, signal, bias=0.0, seed=0):
    """A batch whose features are their class's text, noise, and a pull towards the first class."""
    random = torch.Generator().manual_seed(seed)
    task = Task(load_engine(tiny, "cpu"), CLASSES)
    task.class_features = 0.4 * torch.eye(256)[:5]  # as far apart as real ones
    labels = torch.arange(5).repeat_interleave(torch.tensor(sizes))
    features = 0.025 * torch.randn(len(labels), 256, generator=random)
    features += signal * (torch.eye(256)[labels] + torch.eye(256)[10 + labels])
    features[:, 0] += bias
    features[:, -1] = 1
    batch = Batch(task, [None] * len(labels))
    batch.features = normalize(features)
    return batch, labels


def accuracy(logits, labels):
    return 100 * float((logits.argmax(dim=1).cpu() == torch.as_tensor(labels)).float().mean())


@pytest.mark.parametrize("seed", range(3))
def test_a_mild_bias_is_removed(tiny, seed):
    batch, labels = clusters(tiny, [200] * 5, signal=0.05, bias=0.03, seed=seed)
    found = Auto(steps=0).adapt(batch)
    assert found.route == "balanced"
    assert (
        accuracy(found.head(found.features), labels) > accuracy(batch.zero_shot_logits, labels) + 3
    )


@pytest.mark.parametrize("sizes", [[0, 500, 0, 0, 0], [0, 0, 300, 300, 0], [4, 12, 40, 130, 400]])
@pytest.mark.parametrize("signal", [0.05, 0.1])
def test_real_skew_is_left_alone(tiny, sizes, signal):
    batch, labels = clusters(tiny, sizes, signal)
    zero_shot = accuracy(batch.zero_shot_logits, labels)
    assert accuracy(Auto(steps=0)(batch), labels) >= zero_shot - 1
    assert accuracy(Auto(steps=0, checks=False)(batch), labels) < zero_shot - 10


def test_fewer_images_than_classes_are_never_spread_over_them(tiny):
    batch, labels = clusters(tiny, [0, 60, 0, 0, 0], signal=0.05)
    batch.task.classes, batch.task.class_features = tuple(map(str, range(99))), torch.eye(256)[:99]
    assert accuracy(Auto(steps=0)(batch), labels) >= accuracy(batch.zero_shot_logits, labels) - 1
    assert Auto(steps=0).adapt(batch).support is None


@pytest.mark.parametrize(("copies", "route"), [(1, "zero-shot"), (4, "gentle")])
def test_a_class_is_not_learned_from_single_images(copies, route, tiny):
    batch, _ = clusters(tiny, [60 * copies, 0, 0, 0, 0], signal=0)
    batch.task.classes, batch.task.class_features = tuple(map(str, range(99))), torch.eye(256)[:99]
    batch.features = normalize(batch.features + torch.eye(256)[:60].repeat(copies, 1))
    assert Auto().adapt(batch).route == route


def test_images_that_hardly_differ_are_not_tuned_on(tiny):
    batch, _ = clusters(tiny, [0, 500, 0, 0, 0], signal=0.01)
    found = Auto().adapt(batch)
    assert found.risk < auto.MOST_RISK and found.route == "zero-shot" and found.support is None


def test_invented_groups_are_thrown_away(tiny, monkeypatch):
    batch, labels = clusters(tiny, [100] * 5, signal=0.15)
    scrambled = batch.features[torch.randperm(500, generator=torch.Generator().manual_seed(0))]
    monkeypatch.setattr(Batch, "features_with", lambda batch, norms: scrambled)
    found = Auto(steps=0).adapt(batch)
    assert found.route == "gentle" and found.support < 0.2
    assert accuracy(found.head(found.features), labels) > 99


def test_two_tuned_classes_keep_their_uneven_shares(tiny, monkeypatch):
    batch, labels = clusters(tiny, [250, 50, 0, 0, 0], signal=0.08)
    batch.task.classes, batch.task.class_features = CLASSES[:2], batch.task.class_features[:2]
    monkeypatch.setattr(Auto, "_tuned_norms", lambda method, batch: {"tuned": torch.ones(1)})
    monkeypatch.setattr(Batch, "features_with", lambda batch, norms: batch.features)
    assert accuracy(Auto(checks=False)(batch), labels) >= accuracy(batch.zero_shot_logits, labels)
    monkeypatch.setattr(auto, "FEWEST_TO_EVEN_OUT", 2)
    assert accuracy(Auto(checks=False)(batch), labels) < 90


def test_a_large_set_is_fitted_on_a_sample_of_all_of_it(tiny, monkeypatch):
    monkeypatch.setattr(auto, "MOST_IMAGES", 1000)
    batch, labels = clusters(tiny, [600] * 5, signal=0.05, bias=0.03)  # sorted by class
    found = Auto(steps=0).adapt(batch)
    assert found.route == "balanced" and accuracy(found.head(found.features), labels) > 75


@pytest.mark.parametrize("count", [1, 8, 32])
def test_small_sets_get_zero_shot_with_the_same_prompts(count, tiny, images):
    baseline = Classifier(CLASSES, "zero-shot", tiny, templates=Auto().templates_for())
    logits = Classifier(CLASSES, backbone=tiny).logits(images[:count])
    assert_close(logits, baseline.logits(images[:count]), atol=1e-4, rtol=0)


@pytest.mark.parametrize("method", ["auto", "stata", "mint"])
@pytest.mark.parametrize("count", [1, 60])
def test_copies_of_one_image_give_one_finite_answer(method, count, tiny, images):
    frame = Classifier(CLASSES, method, tiny, "fp32").predict(images[[0] * count])
    assert frame["confidence"].notna().all() and (method == "mint" or frame["label"].nunique() == 1)


def test_the_order_of_the_images_does_not_matter(tiny, images, device):
    classifier = Classifier(CLASSES, "auto", tiny, "fp32", device, seed=None, **TUNED)
    logits = classifier.logits(images)
    assert_close(classifier.logits(images[::-1].copy()).flip(0), logits, atol=0.05, rtol=0)
    untuned = Classifier(CLASSES, "auto", tiny, "fp32", device, checks=False, steps=0)
    assert (untuned.logits(images) - logits).abs().max() > 0.5


def test_a_resnet_keeps_its_encoder(tiny_resnet, images):
    task = Task(load_engine(tiny_resnet), CLASSES)
    assert not Auto(**TUNED).adapt(Batch(task, images)).norms
    with pytest.raises(ValueError, match="mint tunes LayerNorms"):
        Mint()(Batch(task, images))


def test_a_saved_adaptation_applies_without_adapting(tiny, tiny_resnet, images, monkeypatch):
    classifier = Classifier(CLASSES, "auto", tiny, "fp32", **TUNED)
    expected = classifier.logits(images)
    with pytest.raises(ValueError, match="has learned nothing yet"):
        classifier.save("state.safetensors")
    classifier.fit(images).save("state.safetensors")
    monkeypatch.delattr(Auto, "adapt")

    def apply(classes=CLASSES, backbone=tiny):
        saved = Classifier(
            classes, backbone=backbone, precision="fp32", weights="state.safetensors"
        )
        return saved.logits(images[:3])

    assert_close(apply(), expected[:3], atol=1e-3, rtol=0)
    assert_close(apply(["ship", "cat"]), expected[:3, [2, 0]], atol=1e-3, rtol=0)
    with pytest.raises(ValueError, match="unknown class for these weights 'fox'"):
        apply(["cat", "fox"])
    with pytest.raises(ValueError, match="were learned with"):
        apply(backbone=tiny_resnet)


def save_folder(images, labels, classes):
    for number, (image, label) in enumerate(zip(images, labels, strict=True)):
        path = Path("photos", classes[label], f"{number}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(path)


def classify(*options):
    assert main(["classify", "photos", "--out", "out.csv", *options]) == 0
    with Path("out.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def test_the_command_saves_reuses_and_applies(tiny, images, monkeypatch, capsys):
    save_folder(images, np.arange(64) % 5, CLASSES)
    Path("photos/broken.jpg").touch()
    tuned = ["--backbone", tiny, "--steps=3", "--set", "checks=false"]
    first = classify(*tuned)
    monkeypatch.delattr(ImageTower, "encode")  # nothing below encodes or tunes again
    monkeypatch.delattr(auto, "self_train")
    assert classify(*tuned, "--save", "state.safetensors") == first
    assert classify("--backbone", tiny, "--weights", "state.safetensors") == first
    for conflict in ("--method=tent", "--weights=state.safetensors"):
        assert main(["classify", "photos", conflict, "--save=other.safetensors"]) == 1
        assert "--save needs the method auto" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("mix", ["one-class", "sorted"])
def test_the_command_is_safe_on_real_folders(mix, shared):
    split = Split(dataset="cifar10", corruption="contrast", half="report", mix=mix, limit=120)
    data = load_split(split, Storage(shared / "data"))
    save_folder(data.images, data.labels, data.classes)
    rows = classify("--classes", ",".join(data.classes))
    after, before = (
        sum(row[column] == Path(row["path"]).parent.name for row in rows)
        for column in ("label", "zero_shot_label")
    )
    assert after > before if mix == "sorted" else after >= before - 1


def test_neighbours_equal_a_full_sort():
    features = normalize(torch.randn(5000, 8, generator=torch.Generator().manual_seed(0)))
    expected = (features @ features.T).topk(4).values[:, 1:]
    assert_close(nearest_neighbours(features, 3)[0], expected)


def test_stata_finds_clusters_and_respects_absent_classes(tiny):
    batch, labels = clusters(tiny, [0, 150, 150, 0, 150], signal=0.06)
    assert accuracy(StatA()(batch), labels) > accuracy(batch.zero_shot_logits, labels) + 1


def test_mints_first_step_follows_the_sign_of_its_gradient(tiny, images):
    """Against the stock model, with the loss written as its authors' difference of variances."""
    engine = load_engine(tiny, "cpu", "fp32")
    task, tower = Task(engine, CLASSES), load_engine(tiny).backbone.model.visual
    frozen = Batch(task, images[:20]).features
    task.class_features = normalize(frozen[:5] - frozen.mean(dim=0))  # so that labels differ
    batch = Batch(task, images[:20])
    norms = [p for name, p in tower.named_parameters() if "ln_" in name]
    for parameter in norms:
        parameter.requires_grad_()
    features = normalize(tower(batch.pixels))
    labels = task.logits(features).argmax(dim=1)
    groups = [features[labels == label] for label in labels.unique()]
    spread = sum(
        (group - features.detach().mean(0)).square().sum(1).mean()
        - (group - group.detach().mean(0)).square().sum(1).mean()
        for group in groups
    )
    assert len(groups) > 1
    for parameter, gradient in zip(norms, torch.autograd.grad(spread, norms), strict=True):
        parameter.data += 0.007 * gradient.sign()
    expected = task.logits(normalize(tower(batch.pixels))).detach()
    assert (expected - batch.zero_shot_logits).abs().max() > 0.5
    assert_close(Mint(prior=1e12)(batch), expected, atol=0.03, rtol=0)
