"""Each of the engine's savings against the plain loop, on a tiny random CLIP."""

import random
from copy import deepcopy
from dataclasses import replace

import pytest
import torch
from open_clip import image_transform
from PIL import Image
from torch.testing import assert_close

from clipartt_nb.clip.backbones import load_backbone
from clipartt_nb.engine import linear, norm_tuning, text_tower
from clipartt_nb.engine.cache import Cache
from clipartt_nb.engine.image_tower import ImageTower, StockTower, ViTTower, chunk_sizes
from clipartt_nb.engine.pixels import Crops, Preprocessing
from clipartt_nb.engine.precision import choose_precision
from clipartt_nb.engine.resnet import FrozenResNet
from clipartt_nb.engine.task import Batch, Engine, Task
from clipartt_nb.methods.clipartt import Clipartt
from clipartt_nb.methods.tent import Tent
from clipartt_nb.speed.plain import PlainLoop

CPU = torch.device("cpu")
METHODS = pytest.mark.parametrize("method", [Tent(steps=3), Clipartt(steps=3)], ids=["tent", "art"])


def make_batch(backbone, sample, device="cpu", precision="fp32", cache=None):
    engine = Engine(backbone, device, precision)
    engine.image_tower.chunk_size = 7
    return Batch(Task(engine, sample.classes, cache=cache), sample.images)


def assert_matches_plain_loop(method, batch, folder):
    logits = method(batch)
    plain = PlainLoop(load_backbone(folder), batch.task.classes, CPU)
    zero_shot = batch.zero_shot_logits.cpu()
    assert (logits - zero_shot).abs().max() > 0.1, "the method should have had an effect"
    assert_close(logits, plain(method, batch.pixels), atol=2e-3, rtol=0)


@METHODS
@pytest.mark.parametrize("onednn", [False, torch.backends.mkldnn.is_available()])
def test_rewritten_towers(method, onednn, tiny_openai, tiny, sample, device, monkeypatch):
    monkeypatch.setattr(linear, "prefers_onednn", lambda device: onednn and device == CPU)
    batch = make_batch(tiny_openai, sample, device)
    assert isinstance(batch.task.engine.image_tower, ViTTower)
    assert_matches_plain_loop(method, batch, tiny)


@METHODS
def test_stock_towers(method, tiny, sample, device):
    batch = make_batch(load_backbone(tiny), sample, device)
    assert isinstance(batch.task.engine.image_tower, StockTower)
    assert_matches_plain_loop(method, batch, tiny)


@METHODS
def test_resnet_adapts_on_whole_batch_statistics(method, tiny_resnet, sample):
    backbone = load_backbone(tiny_resnet)
    batch = make_batch(backbone, sample)
    assert_matches_plain_loop(method, batch, tiny_resnet)
    assert_close(batch.features, backbone.model.encode_image(batch.pixels, normalize=True))


@pytest.mark.parametrize("onednn", [False, torch.backends.mkldnn.is_available()])
def test_the_folded_resnet(onednn, tiny_resnet, sample, device, monkeypatch):
    monkeypatch.setattr(linear, "prefers_onednn", lambda device: onednn and device == CPU)
    backbone = replace(load_backbone(tiny_resnet), is_openai=True)
    exact, rounded = (make_batch(backbone, sample, device, name) for name in ("fp32", "bf16"))
    assert isinstance(exact.task.engine.frozen_tower, FrozenResNet)
    stock = backbone.model.encode_image(exact.pixels.cpu(), normalize=True)
    assert_close(exact.features.cpu(), stock, atol=1e-4, rtol=0)
    assert 0 < (rounded.features.cpu() - stock).abs().max() < 5e-3


@pytest.mark.parametrize("nodes", [1, 25, 10_000])
@pytest.mark.parametrize("seed", range(3))
def test_shared_beginnings_change_no_feature_or_gradient(
    nodes, seed, tiny_openai, device, monkeypatch
):
    monkeypatch.setattr(text_tower, "NODES_PER_TREE", nodes)
    choose = random.Random(seed)
    endings = [choose.choices(["cat", "or", "!", "<end_of_text>"], k=n % 6) for n in range(60)]
    ids = tiny_openai.tokenize([" ".join(["a photo", *ending]) for ending in endings])
    context = torch.linspace(-0.05, 0.05, 32, device=device).view(2, 16).requires_grad_()

    def results(kind):
        tower = kind(tiny_openai, torch.device(device))
        soft = tower.encode_ids(ids, context)
        return tower.encode_ids(ids), soft, torch.autograd.grad(soft[::2, 0].mean(), context)

    assert_close(
        results(text_tower.CausalTextTower), results(text_tower.StockTextTower), atol=1e-4, rtol=0
    )


def test_recomputation_changes_memory_and_not_the_result(tiny_openai, sample, monkeypatch):
    def run(budget):
        monkeypatch.setattr(norm_tuning, "memory_budget", lambda device: budget)
        kept = []

        def note(tensor):
            kept.append(tensor.nbytes)
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            return Clipartt(steps=2)(make_batch(tiny_openai, sample)), sum(kept)

    (none, least), (some, middle), (everything, most) = map(run, [0, 1e6, 1e12])
    assert least < middle < most and least < most / 4
    assert_close(none, everything, atol=1e-4, rtol=0)
    assert_close(some, everything, atol=1e-4, rtol=0)


@METHODS
@pytest.mark.parametrize("rewritten", [True, False])
def test_bf16_follows_fp32(method, rewritten, tiny_openai, tiny, sample, device):
    backbone = tiny_openai if rewritten else load_backbone(tiny)
    batch = make_batch(backbone, sample, device)
    exact, rounded = method(batch), method(make_batch(backbone, sample, device, "bf16"))
    effect = (exact - batch.zero_shot_logits.cpu()).abs().mean()
    assert rounded.dtype == torch.float32
    assert 0 < (rounded - exact).abs().mean() < effect / 3


def test_a_resnet_is_tuned_in_fp32_at_any_precision(tiny_resnet, sample):
    batches = (make_batch(load_backbone(tiny_resnet), sample, "cpu", p) for p in ("fp32", "bf16"))
    assert_close(*map(Tent(steps=1), batches), atol=1e-5, rtol=0)


def test_an_interrupted_run_leaves_the_model_alone(tiny_openai, sample):
    class Interrupted(Tent):
        def loss(self, features, batch):
            if next(calls) == 9:
                raise KeyboardInterrupt
            return super().loss(features, batch)

    calls = iter(range(100))
    weights, batch = deepcopy(tiny_openai.model.state_dict()), make_batch(tiny_openai, sample)
    before = batch.features
    with pytest.raises(KeyboardInterrupt):
        Interrupted()(batch)
    assert torch.equal(Batch(batch.task, sample.images).features, before)
    assert_close(tiny_openai.model.state_dict(), weights, atol=0, rtol=0)


@pytest.mark.parametrize("model", ["tiny", "tiny_resnet"])
@pytest.mark.parametrize("threads", [1, 2, 3])
def test_features_are_the_same_on_any_number_of_cores(model, threads, sample, request):
    backbone = replace(load_backbone(request.getfixturevalue(model)), is_openai=True)
    batch = Batch(Task(Engine(backbone, "cpu", "fp32"), sample.classes), sample.images)
    batch.task.engine.frozen_tower.chunk_size = 2
    stock, usual = backbone.model.encode_image(batch.pixels, True), torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        assert_close(batch.features, stock, atol=1e-4, rtol=0)
        assert torch.get_num_threads() == threads
    finally:
        torch.set_num_threads(usual)


def test_a_tower_without_norms_is_refused():
    with pytest.raises(ValueError, match="no LayerNorm or BatchNorm"):
        norm_tuning.tunable_copy(ImageTower(CPU, 1))


def test_cached_features_serve_any_order_but_only_their_precision(tiny_openai, sample, tmp_path):
    cache = Cache(tmp_path)
    batch = make_batch(tiny_openai, sample, cache=cache)
    features = batch.features
    batch.task.engine.frozen_tower = None  # encoding again would fail
    assert torch.equal(Batch(batch.task, sample.images[::-1]).features, features.flip(0))
    rounded = make_batch(tiny_openai, sample, precision="bf16", cache=cache).features
    assert not torch.equal(rounded, features)


def test_a_damaged_cache_is_named(tmp_path):
    cache = Cache(tmp_path)
    cache.path.write_text("not a database" * 100)
    with pytest.raises(OSError, match="arrays.sqlite, which is safe to delete"):
        cache.read(["key"])


@pytest.mark.parametrize("largest", [1, 2, 6, 32])
def test_chunks_cover_the_batch(largest):
    for count in range(1, 200):
        sizes = chunk_sizes(count, largest)
        assert sum(sizes) == count and min(sizes) >= 1 and max(sizes) <= largest


@pytest.mark.parametrize(("supported", "expected"), [(True, "bf16"), (False, "fp32")])
def test_auto_precision_follows_the_hardware(supported, expected, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: supported)
    assert choose_precision("auto", CPU) == expected


@pytest.mark.parametrize("resize_mode", ["shortest", "longest", "squash"])
def test_crops_give_open_clips_pixels(resize_mode, sample, device):
    transform = image_transform(48, False, mean=0.3, std=(0.2, 0.4, 0.6), resize_mode=resize_mode)
    images = [Image.fromarray(array[:20]) for array in sample.images[:3]]
    halves = Preprocessing(transform, torch.device(device))
    crops = Crops([halves.crop(image) for image in images], halves)
    assert_close(crops[1:].cpu(), torch.stack([transform(image) for image in images[1:]]))
