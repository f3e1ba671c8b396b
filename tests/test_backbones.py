"""Names give real weights, or an error."""

import shutil
import socket

import open_clip
import pytest
import torch
from conftest import save_tiny_clip
from huggingface_hub import constants
from PIL.Image import fromarray
from torch.testing import assert_close

from clipartt_nb.clip.backbones import OPENAI_WEIGHTS, load_backbone, openai_weights_file
from clipartt_nb.engine.task import Batch, Engine, Task


@pytest.mark.slow
@pytest.mark.parametrize("name", OPENAI_WEIGHTS)
def test_pinned_models_equal_open_clips_own(name, sample, device):
    architecture = name.replace("/", "-") + "-quickgelu"
    stock, preprocess = open_clip.create_model_from_pretrained(
        architecture, str(openai_weights_file(name))
    )
    images = [fromarray(image).resize((50, 40)) for image in sample.images[:2]]
    tokens = open_clip.tokenize([f"a photo of a {name}" for name in sample.classes])
    with torch.no_grad():
        image_features, text_features, scale = stock.eval()(
            torch.stack([preprocess(image) for image in images]), tokens
        )
    engine = Engine(load_backbone(name), device, "fp32")
    logits = Batch(Task(engine, sample.classes), images).zero_shot_logits
    tolerance = 1e-3 if device == "cpu" else 0.05  # cuDNN's convolutions default to TF32
    assert_close(logits.cpu(), scale * image_features @ text_features.T, atol=tolerance, rtol=0)


def test_cached_weights_need_no_network(monkeypatch):
    openai_weights_file("ViT-B/32")
    attempts = []

    def refuse(*arguments, **options):
        attempts.append(arguments)
        raise OSError("no network")

    monkeypatch.setattr(socket.socket, "connect", refuse)
    monkeypatch.setattr(socket.socket, "send", refuse)
    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    assert load_backbone("ViT-B-32").identity.endswith(OPENAI_WEIGHTS["ViT-B/32"][1])
    assert not attempts


def test_uncached_weights_offline_are_an_error(monkeypatch, tmp_path):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(FileNotFoundError, match="(?s)no weights for RN50.*hf download"):
        load_backbone("RN50")


def test_a_folder_without_weights_is_not_a_random_model(tiny, tmp_path):
    shutil.copy(f"{tiny}/open_clip_config.json", tmp_path)
    with pytest.raises(FileNotFoundError, match="no usable weights"):
        load_backbone(str(tmp_path))


@pytest.mark.parametrize(
    ("name", "message"), [("ViT-B/33", "unknown backbone"), ("ViT-g-14", "name the weights")]
)
def test_names_that_do_not_say_which_weights(name, message):
    with pytest.raises(ValueError, match=message):
        load_backbone(name)


def test_identity_follows_the_weights_and_not_the_folder(tiny, tmp_path):
    identity = load_backbone(tiny).identity
    assert load_backbone(save_tiny_clip(tmp_path / "same")).identity == identity
    assert load_backbone(save_tiny_clip(tmp_path / "other", seed=1)).identity != identity
