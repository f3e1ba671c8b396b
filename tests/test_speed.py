"""The benchmark compares equal work, and counts it rightly. Nothing here asserts a time."""

from dataclasses import replace

import pytest
import torch

from clipartt_nb.cli import main
from clipartt_nb.clip.backbones import load_backbone
from clipartt_nb.engine import linear
from clipartt_nb.engine.task import Batch, Engine, Task
from clipartt_nb.methods.registry import METHODS, make_method
from clipartt_nb.speed import benchmark
from clipartt_nb.speed.benchmark import PLAIN, Benchmark, benchmark_images
from clipartt_nb.speed.meter import counted


@pytest.mark.parametrize("name", [name for name in METHODS if name != "difftpt"])
def test_each_method_agrees_with_its_plain_version(name, tiny, storage, monkeypatch):
    def load_rewritten(name):
        return replace(load_backbone(name), is_openai=True)

    monkeypatch.setattr(benchmark, "load_backbone", load_rewritten)
    settings = {"auto": {"checks": False}, "tpt": {"views": 10}}.get(name, {})
    method = make_method(name, **settings)
    method = method.changed(steps=1) if hasattr(method, "steps") else method
    count = 2 if name in ("tpt", "cocoop") else 48
    case = Benchmark(method, benchmark_images("sample", count, storage), tiny, "cpu")
    (_, plain, _), (_, ours, operations) = map(case._measure, [PLAIN, "fp32"])
    assert ours.shape == (count, 8) and operations > 0
    assert ours == pytest.approx(plain, abs=0.02)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("model", ["tiny", "tiny_resnet"])
def test_onednns_kernels_count_as_pytorchs_own(model, sample, request, monkeypatch):
    backbone = replace(load_backbone(request.getfixturevalue(model)), is_openai=True)

    def operations(onednn):
        monkeypatch.setattr(linear, "prefers_onednn", lambda device: onednn)
        batch = Batch(Task(Engine(backbone, "cpu", "fp32"), sample.classes), sample.images)
        return counted(lambda: batch.features)[1]

    assert operations(True) == operations(False) > 0


@pytest.mark.slow
def test_the_command_labels_a_scaled_time(tiny, capsys):
    command = "benchmark --methods tent --images 12 --plain-images 6 --classes 5 --steps 2"
    assert main([*command.split(), "--device=cpu", "--backbone", tiny]) == 0
    header, _, first = capsys.readouterr().out.splitlines()[2:5]
    line = {k.strip(): v.strip() for k, v in zip(header.split("|"), first.split("|"), strict=True)}
    assert line["images x classes"] == "12 x 5" and line["plain, s"].endswith("(from 6)")
    assert line["same labels"] == "6/6" and float(line["logit change"]) < 1e-2
