"""Shared fixtures: a tiny random CLIP, isolated folders, a local server, and reference files."""

import hashlib
import json
import os
import threading
from dataclasses import replace
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import open_clip
import pytest
import torch
from safetensors.torch import save_file

from clipartt_nb.clip.backbones import load_backbone
from clipartt_nb.data.sample import load_sample
from clipartt_nb.download import Download
from clipartt_nb.files import Storage

REPOSITORY = Path(__file__).parents[1]
SHARED = Path(os.environ.get("CLIPARTT_SHARED", REPOSITORY.parent / "shared"))
DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]

TINY_VIT = {"image_size": 32, "patch_size": 8, "layers": 3, "width": 32, "head_width": 8}
TINY_RESNET = {"image_size": 64, "patch_size": None, "layers": [1, 1, 1, 1], "width": 8}


def pytest_addoption(parser):
    parser.addoption("--require-shared", action="store_true", help="fail, not skip, without them")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "shared" in item.fixturenames:
            item.add_marker("shared")


@pytest.fixture(scope="session")
def shared(request):
    """The folder that holds `reference/` and `data/`."""
    if not (SHARED / "reference").is_dir():
        stop = pytest.fail if request.config.getoption("--require-shared") else pytest.skip
        stop(f"no reference outputs in {SHARED}; set CLIPARTT_SHARED")
    return SHARED


@pytest.fixture(autouse=True)
def storage(tmp_path, monkeypatch, request):
    """Every test works in an empty folder, and downloads no data unless it says so."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CLIPARTT_DATA", str(tmp_path / "data"))
    monkeypatch.setenv("CLIPARTT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("CLIPARTT_OFFLINE", "1")
    return Storage(offline="publish" not in request.fixturenames)


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


def save_tiny_clip(folder, vision=TINY_VIT, seed=0):
    config = {
        "embed_dim": 256,  # keeps random cosines small, as real ones are
        "quick_gelu": True,
        "vision_cfg": vision,
        "text_cfg": {"width": 16, "heads": 2, "layers": 2},
    }
    torch.manual_seed(seed)
    model = open_clip.CLIP(**config, init_logit_scale=4.605170185988092)
    for parameter in model.parameters():
        if parameter.ndim == 1:  # biases and norms start at 0 and 1, which would hide mistakes
            parameter.data += 0.05 * torch.randn_like(parameter)
    folder.mkdir(exist_ok=True)
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    save_file(model.state_dict(), folder / "open_clip_model.safetensors")
    return str(folder)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny random ViT CLIP."""
    return save_tiny_clip(tmp_path_factory.mktemp("vit"))


@pytest.fixture(scope="session")
def tiny_resnet(tmp_path_factory):
    return save_tiny_clip(tmp_path_factory.mktemp("resnet"), TINY_RESNET)


@pytest.fixture
def tiny_openai(tiny):
    """The tiny ViT, marked for the rewritten towers."""
    return replace(load_backbone(tiny), is_openai=True)


@pytest.fixture(scope="session")
def sample():
    return load_sample(crops_per_class=3)


class Handler(SimpleHTTPRequestHandler):
    def copyfile(self, source, destination):
        destination.write(source.read(10 if "cut" in self.path else -1))

    def log_message(self, *arguments):
        pass


@pytest.fixture
def site(tmp_path):
    (tmp_path / "site").mkdir()
    return tmp_path / "site"


@pytest.fixture
def publish(site, storage, monkeypatch):
    """Describe a file of `site` as a download from a local server."""
    monkeypatch.delenv("CLIPARTT_OFFLINE")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=site)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        yield lambda name: Download(name, f"{address}/{name}", checksum(site / name))
        server.shutdown()


def checksum(path):
    return f"md5:{hashlib.md5(path.read_bytes()).hexdigest()}"
