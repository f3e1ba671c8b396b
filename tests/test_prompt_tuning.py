"""TPT, DiffTPT and the few-shot methods, on a tiny random CLIP."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import save_tiny_clip
from PIL import Image
from torch.nn.functional import cross_entropy
from torch.testing import assert_close

from clipartt_nb import Classifier
from clipartt_nb.clip.backbones import load_backbone
from clipartt_nb.data.catalog import Split
from clipartt_nb.data.views import random_crop
from clipartt_nb.engine.soft_prompts import SoftPrompts
from clipartt_nb.engine.task import Batch, Engine, Task
from clipartt_nb.methods.coop import CoOp
from clipartt_nb.methods.learned import read_coop_checkpoint
from clipartt_nb.methods.tpt import DiffTpt, Tpt
from clipartt_nb.runs import training
from clipartt_nb.runs.evaluate import Evaluator
from clipartt_nb.speed.baselines import PlainStream

QUICK = {
    "coop": {"epochs": 30, "images_per_step": 4},
    "cocoop": {"epochs": 3},
    "tip-adapter": {"crops": 2, "alpha": 20, "beta": 20},
}


@pytest.mark.parametrize("rewritten", [True, False])
@pytest.mark.parametrize("steps", [1, 2])
def test_tpt_matches_the_plain_loop(rewritten, steps, tiny_openai, tiny, sample, device):
    backbone, method = (
        tiny_openai if rewritten else load_backbone(tiny),
        Tpt(steps=steps, augmix=True),
    )
    task = Task(Engine(backbone, device, "fp32"), sample.classes, Tpt.templates)
    batch = Batch(task, sample.images[:2])
    logits = method(batch)
    plain = PlainStream(Task(Engine(load_backbone(tiny), "cpu"), sample.classes, Tpt.templates))
    assert (logits - batch.zero_shot_logits.cpu()).abs().max() > 0.1
    assert_close(logits, plain(method, batch.images), atol=0.02, rtol=0)


def test_tpt_labels_each_image_alone(tiny, sample):
    classifier = Classifier(sample.classes, "tpt", tiny, "fp32", views=10)
    assert_close(classifier.logits(sample.images[:3])[2:], classifier.logits(sample.images[2:3]))


def test_a_context_equals_the_words_it_embeds(tiny_openai, sample):
    engine = Engine(tiny_openai, "cpu", "fp32")
    first, second = (Task(engine, sample.classes, [text]) for text in ("a big {}.", "the red {}."))
    features = first.class_features
    logits = SoftPrompts(first).logits(features, SoftPrompts(second).initial)
    assert_close(logits, second.logits(features), atol=1e-3, rtol=0)
    with pytest.raises(ValueError, match="needs words before the class name"):
        SoftPrompts(first, "{} texture.")


@pytest.mark.parametrize("size", [(1, 1), (300, 7), (64, 64)])
def test_crops_of_any_shape(size):
    random = np.random.default_rng(0)
    for _ in range(50):
        crop = random_crop(Image.new("RGB", size, "red"), 16, random)
        assert crop.getcolors() == [(256, (255, 0, 0))]


@pytest.fixture
def tiny_pipeline(tmp_path):
    """The folder of a random image-variation pipeline of the real class."""
    diffusers, transformers = pytest.importorskip("diffusers"), pytest.importorskip("transformers")
    torch.manual_seed(0)
    encoder = transformers.CLIPVisionConfig(
        hidden_size=8, projection_dim=8, intermediate_size=8, num_hidden_layers=1,
        num_attention_heads=2, image_size=16, patch_size=8,
    )  # fmt: skip
    diffusers.StableDiffusionImageVariationPipeline(
        vae=diffusers.AutoencoderKL(block_out_channels=[8], norm_num_groups=4),
        unet=diffusers.UNet2DConditionModel(
            sample_size=16, block_out_channels=[8], down_block_types=["CrossAttnDownBlock2D"],
            up_block_types=["CrossAttnUpBlock2D"], cross_attention_dim=8, norm_num_groups=4,
            attention_head_dim=2, layers_per_block=1,
        ),
        image_encoder=transformers.CLIPVisionModelWithProjection(encoder),
        feature_extractor=transformers.CLIPImageProcessor(size=16, crop_size=16),
        scheduler=diffusers.DDIMScheduler(),
        safety_checker=None,
        requires_safety_checker=False,
    ).save_pretrained(tmp_path / "pipeline")  # fmt: skip
    return str(tmp_path / "pipeline")


def test_difftpt_learns_from_generated_views(tiny_pipeline, tiny_openai, sample):
    method = DiffTpt(pipeline=tiny_pipeline, views=4, generated=9, diffusion_steps=2)
    task = Task(Engine(tiny_openai, "cpu", "fp32"), sample.classes, Tpt.templates)
    batch = Batch(task, sample.images[:1])
    features = method.view_features(batch, 0)
    assert len(features.unique(dim=0)) == 13
    assert_close(features[0], batch.features[0])
    assert torch.equal(method(batch), method(batch))
    assert not torch.allclose(method(batch), method.changed(guidance=9, confident=1)(batch))
    assert (method(batch) - batch.zero_shot_logits).abs().max() > 0.1


def colours(seed, count=8):
    """Noisy red, green and blue squares."""
    labels = np.arange(3 * count) % 3
    noise = np.random.default_rng(seed).integers(80, size=(len(labels), 32, 32, 3))
    return (noise + 170 * np.eye(3)[labels, None, None]).astype(np.uint8), labels


@pytest.mark.parametrize("method", QUICK)
def test_learns_saves_and_loads(method, tiny, device):
    classes, (source, labels), (test, truth) = ["cat", "dog", "ship"], colours(0), colours(1)
    classifier = Classifier(classes, method, tiny, "fp32", device, **QUICK[method])
    with pytest.raises(ValueError, match="needs labelled images"):
        classifier.logits(test)
    logits = classifier.fit(source, np.take(classes, labels)).logits(test)
    zero_shot = Classifier(classes, backbone=tiny).logits(test)
    losses = [cross_entropy(scores, torch.tensor(truth)) for scores in (logits, zero_shot)]
    assert losses[0] < losses[1] / 2

    classifier.save("learned.safetensors")
    settings = QUICK[method] | {"weights": "learned.safetensors"}
    moved = Classifier(["ship", "cat"], method, tiny, "fp32", device, **settings)
    assert_close(moved.logits(test), logits[:, [2, 0]], atol=1e-3, rtol=0)
    other = save_tiny_clip(Path("other"), seed=1)
    with pytest.raises(ValueError, match="were learned with"):
        Classifier(classes, method, other, **settings).logits(test)


def test_only_prompts_move_to_unseen_classes(tiny):
    source, labels = colours(0, count=1)
    for method in ("coop", "tip-adapter"):
        fitted = Classifier("a,b,c", method, tiny, **QUICK[method]).fit(source, "abc").method
        unseen = Classifier(["pickup truck", "b"], fitted, tiny, batch_size=2)
        if method == "coop":
            assert unseen.logits(source).shape == (3, 2)
        else:
            with pytest.raises(ValueError, match="no labelled images of 'pickup truck'"):
                unseen.logits(source)
    with pytest.raises(ValueError, match="3 images but 2 labels"):
        Classifier("a,b,c", "coop", tiny).fit(source, "ab")


def test_a_run_trains_once_on_another_set(tiny, sample, monkeypatch):
    monkeypatch.setattr(training, "load_clean", lambda name, storage: sample)
    sizes, learn = [], CoOp.learn
    monkeypatch.setattr(CoOp, "learn", lambda *args: sizes.append(len(args[1])) or learn(*args))
    evaluator, method = Evaluator(backbone=tiny, progress=False), CoOp(epochs=2, shots=2)
    records = [evaluator.run(method, Split(dataset="sample", limit=n)) for n in (4, 5)]
    assert sizes == [16] and records[0].inputs.training == records[1].inputs.training
    with pytest.raises(ValueError, match="cannot be tested on its own source"):
        evaluator.run(method.changed(source="sample"), Split(dataset="sample"))


def make_a_folder(name):
    Path(name).mkdir()


class MakesAFolder:
    def __reduce__(self):
        return make_a_folder, ("made",)


def test_coops_checkpoints_load_without_running_them(tiny, sample):
    context = torch.nn.Parameter(0.02 * torch.randn(4, 16))
    optimizer = torch.optim.SGD([context], momentum=0.9)
    context.sum().backward()
    optimizer.step()
    checkpoint = {
        "state_dict": {"ctx": context.detach().half(), "token_prefix": torch.zeros(1000, 1, 16)},
        "epoch": 50,
        "optimizer": optimizer.state_dict(),
        "scheduler": {"successor": torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 50)},
        "extra": MakesAFolder(),
    }
    torch.save(checkpoint, "model.pth.tar-50")
    learned = read_coop_checkpoint(Path("model.pth.tar-50"))
    assert_close(learned.tensors, {"ctx": context.detach().half().float()})
    classifier = Classifier(sample.classes, "coop", tiny, weights="model.pth.tar-50")
    assert classifier.logits(sample.images[:2]).shape == (2, 8) and not os.path.lexists("made")

    Path("cut.pth.tar-50").write_bytes(Path("model.pth.tar-50").read_bytes()[:900])
    with pytest.raises(ValueError, match="cut.pth.tar-50 is not a usable CoOp checkpoint"):
        CoOp(weights="cut.pth.tar-50")
