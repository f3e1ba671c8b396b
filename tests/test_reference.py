"""Real weights against the outputs of the authors' code."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch.nn import functional

from clipartt_nb import Classifier
from clipartt_nb.clip.backbones import load_backbone
from clipartt_nb.engine import linear
from clipartt_nb.engine.precision import has_fast_bf16
from clipartt_nb.engine.task import Batch, Engine, Task, load_engine
from clipartt_nb.methods.registry import make_method

SIZES = [16, pytest.param(128, marks=pytest.mark.slow)]


def load_reference(shared, size):
    return np.load(shared / "reference" / f"norm_tuning_batch{size}.npz")


def reference_batch(reference, engine):
    return Batch(Task(engine, reference["classes"]), reference["images"])


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("method", ["tent", "clipartt"])
def test_logits_after_0_1_3_and_10_steps(shared, device, size, method):
    reference = load_reference(shared, size)
    batch = reference_batch(reference, load_engine("ViT-B/32", device, "fp32"))
    path = [logits.cpu() for logits in make_method(method).trajectory(batch)]
    names = {0: "zero_shot"} | {steps: f"{method}_logits_{steps}" for steps in (1, 3, 10)}
    errors = {name: np.abs(path[n].numpy() - reference[name]).max() for n, name in names.items()}
    print(size, errors)
    assert max(errors.values()) < 1e-3


@pytest.mark.parametrize("size", SIZES)
def test_lame(shared, device, size):
    reference = load_reference(shared, size)
    classifier = Classifier(reference["classes"], "lame", precision="fp32", device=device)
    probabilities = classifier.logits(reference["images"]).softmax(dim=1)
    assert_allclose(probabilities, reference["lame_probs"], atol=1e-3, rtol=0)


@pytest.mark.parametrize("target", ["image", "text"])
def test_single_targets(shared, device, target):
    reference = load_reference(shared, 16)
    classifier = Classifier(
        reference["classes"], "clipartt", precision="fp32", device=device, steps=1, target=target
    )
    expected = reference[f"clipartt_{target}_target_logits_1"]
    assert_allclose(classifier.logits(reference["images"]), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("dataset", ["eurosat", "caltech101"])
@pytest.mark.parametrize("step", [1, 7, 600])
@pytest.mark.parametrize(
    ("method", "settings", "key"),
    [("tda", {}, "logits"), ("taea", {"adapter": False}, "logits_negative_cache_only")],
)
def test_caches(shared, device, dataset, step, method, settings, key):
    reference = np.load(shared / "reference" / f"tda_{dataset}.npz")
    images, text = (torch.tensor(reference[f"{n}_features"]).to(device) for n in ("image", "text"))
    stream = make_method(method, **settings).for_dataset(dataset).start(text, length=600)
    logits = torch.cat([stream.feed(part) for part in images.split(step)])
    assert_allclose(logits.cpu(), reference[key], atol=1e-3, rtol=0)


def emulate_bf16(monkeypatch):
    """Do as bfloat16 hardware does, at float32 speed: sum in float32, and round the result."""

    def product(inputs, weight, bias):
        bias = None if bias is None else bias.float()
        return functional.linear(inputs.float(), weight.float(), bias).to(inputs.dtype)

    monkeypatch.setattr(linear, "prefers_onednn", lambda device: True)
    monkeypatch.setattr(linear, "has_fast_bf16", lambda device: True)
    monkeypatch.setattr(linear, "_pack", torch.Tensor.contiguous)
    monkeypatch.setattr(linear, "_packed_product", product)


@pytest.mark.slow
def test_bf16_keeps_the_labels(shared, device, monkeypatch):
    if not has_fast_bf16(torch.device(device)):
        emulate_bf16(monkeypatch)
    reference = load_reference(shared, 128)
    batch = reference_batch(reference, Engine(load_backbone("ViT-B/32"), device, "bf16"))
    labels = make_method("clipartt")(batch).argmax(dim=1).numpy()
    agreeing = (labels == reference["clipartt_logits_10"].argmax(axis=1)).sum()
    print(agreeing, "of 128 labels agree")
    assert agreeing >= 124
