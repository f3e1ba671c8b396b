"""Records: what is reused, what is not, and what survives a fault."""

import errno
import json
import os
import resource
import sqlite3
import subprocess
import sys
import threading
import time
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from conftest import save_tiny_clip

from clipartt_nb.cli import main
from clipartt_nb.data import catalog
from clipartt_nb.data.catalog import Split
from clipartt_nb.data.images import Images, as_stored
from clipartt_nb.engine.task import Batch, Engine, Task
from clipartt_nb.files import write_atomically
from clipartt_nb.methods.clipartt import Clipartt
from clipartt_nb.methods.tent import Tent
from clipartt_nb.methods.zero_shot import ZeroShot
from clipartt_nb.runs import batches
from clipartt_nb.runs.evaluate import Evaluator
from clipartt_nb.runs.records import read_record

SPLIT = Split(dataset="sample", corruption="fog", limit=10)


@pytest.fixture
def evaluator(tiny):
    return Evaluator(backbone=tiny, device="cpu", precision="fp32", progress=False)


@pytest.fixture
def batch_sizes(monkeypatch):
    """The size of every batch that is computed."""
    sizes, predict = [], batches._predict

    def counting(methods, batch):
        sizes.append(len(batch))
        return predict(methods, batch)

    monkeypatch.setattr(batches, "_predict", counting)
    return sizes


def record_files():
    return list(Path("results").rglob("*.json"))


def test_a_finished_run_is_not_repeated(evaluator, batch_sizes):
    first = evaluator.run(Tent(steps=1, batch_size=4), SPLIT)
    assert evaluator.run(Tent(steps=1, batch_size=4), SPLIT) == first
    assert batch_sizes == [4, 4, 2]  # the paper keeps the short batch
    assert first.zero_shot_correct == evaluator.run(ZeroShot(), SPLIT).correct


def test_a_longer_run_reuses_only_whole_batches_with_the_same_inputs(evaluator, batch_sizes):
    method = Clipartt(steps=2, batch_size=4)
    evaluator.run(method, SPLIT.model_copy(update={"limit": 4}))
    evaluator.run(method, SPLIT.model_copy(update={"limit": 6}))
    replace(evaluator, precision="bf16").run(method, SPLIT.model_copy(update={"limit": 8}))
    extended = evaluator.run(method, SPLIT)
    assert batch_sizes == [4, 2, 4, 4, 4, 2]
    fresh = replace(evaluator, results_dir=Path("again")).run(method, SPLIT)
    timing = {"finished", "seconds"}
    assert extended.model_dump(exclude=timing) == fresh.model_dump(exclude=timing)


def test_a_shorter_run_is_cut_from_a_longer_one(evaluator, batch_sizes):
    method = Clipartt(steps=2, batch_size=4)
    evaluator.run(method, SPLIT)
    splits = [SPLIT.model_copy(update={"limit": limit}) for limit in (8, 6)]
    derived = [evaluator.run(method, split) for split in splits]
    assert batch_sizes == [4, 4, 2, 2]
    for record, split in zip(derived, splits, strict=True):
        fresh, timing = replace(evaluator, fresh=True).run(method, split), {"finished", "seconds"}
        assert record.model_dump(exclude=timing) == fresh.model_dump(exclude=timing)


def test_every_change_is_a_new_run(evaluator, tmp_path, monkeypatch, sample):
    class Revised(Tent):
        revision = 2

    method = Tent(steps=1)
    evaluator.run(method, SPLIT)
    for other in (Tent(steps=2), Tent(steps=1, batch_size=5), Revised(steps=1)):
        evaluator.run(other, SPLIT)
    for change in ({"seed": 1}, {"severity": 1}, {"limit": 9}, {"corruption": None}):
        evaluator.run(method, SPLIT.model_copy(update=change))
    replace(evaluator, precision="bf16").run(method, SPLIT)
    for seed in (1, 2):  # other weights under one name
        replace(evaluator, backbone=save_tiny_clip(tmp_path / "m", seed=seed)).run(method, SPLIT)
    monkeypatch.setattr(catalog, "load_sample", lambda: sample)  # other images under one name
    evaluator.run(method, SPLIT)
    assert len(record_files()) == 12


def test_labels_do_not_reach_the_method(evaluator, monkeypatch, sample):
    records = []
    for labels in (sample.labels, (sample.labels + 1) % 8):
        monkeypatch.setattr(catalog, "load_sample", lambda new=labels: replace(sample, labels=new))
        records.append(evaluator.run(Clipartt(steps=2), SPLIT))
    assert records[0].predictions == records[1].predictions
    assert records[0].correct != records[1].correct


def finished_batches(storage):
    path = storage.cache_dir / "arrays.sqlite"
    with suppress(sqlite3.Error), closing(sqlite3.connect(f"file:{path}?mode=ro", uri=True)) as db:
        return db.execute("SELECT count(*) FROM arrays WHERE key LIKE '%/%'").fetchone()[0]
    return 0


def test_a_killed_run_resumes_to_the_same_record(evaluator, tiny, storage, batch_sizes):
    command = "evaluate --method tent --dataset sample --batch-size 4 --steps 8 --precision fp32"
    program = "import sys; from clipartt_nb.cli import main; sys.exit(main())"
    arguments = [*command.split(), "--device", "cpu", "--backbone", tiny]
    with subprocess.Popen([sys.executable, "-c", program, *arguments]) as process:
        while process.poll() is None and finished_batches(storage) < 2:
            time.sleep(0.01)
        process.kill()
    assert not record_files()

    assert main(arguments) == 0
    assert 0 < len(batch_sizes) <= 14 and finished_batches(storage) == 0
    (resumed,) = map(read_record, record_files())
    unbroken = replace(evaluator, results_dir=Path("again")).run(
        Tent(steps=8, batch_size=4), Split(dataset="sample")
    )
    assert resumed.predictions == unbroken.predictions


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:50], "is damaged"),
        (lambda text: json.dumps(json.loads(text) | {"labels": [1]}), "is damaged"),
        (lambda text: json.dumps(json.loads(text) | {"format": 2}), "format 2: upgrade"),
    ],
)
def test_an_unreadable_record_is_named_and_kept(damage, message, evaluator):
    evaluator.run(ZeroShot(), SPLIT)
    (path,) = record_files()
    damaged = damage(path.read_text())
    path.write_text(damaged)
    with pytest.raises(ValueError, match=f"{path.name}.* {message}"):
        evaluator.run(ZeroShot(), SPLIT)
    assert path.read_text() == damaged


def test_a_damaged_cache_is_named_and_loses_no_record(evaluator, storage):
    finished = evaluator.run(ZeroShot(), SPLIT)
    (storage.cache_dir / "arrays.sqlite").write_bytes(b"not a database" * 99)
    assert evaluator.run(ZeroShot(), SPLIT) == finished
    with pytest.raises(OSError, match="arrays.sqlite, which is safe to delete"):
        evaluator.run(Tent(steps=1), SPLIT)


def test_a_run_that_cannot_save_its_record_keeps_its_batches(evaluator, batch_sizes, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="cannot write .*No space"):
        patch.setattr(os, "fsync", full)
        evaluator.run(Tent(steps=1, batch_size=4), SPLIT)
    assert not list(Path("results").rglob("*.*"))
    evaluator.run(Tent(steps=1, batch_size=4), SPLIT)
    assert batch_sizes == [4, 4, 2] and len(record_files()) == 1


def test_a_full_disk_keeps_the_old_file(tmp_path):
    path = tmp_path / "record.json"
    path.write_text("old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(OSError, match="cannot write .*record.json"):
            write_atomically(path, "new" * 1000)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_the_next_batch_is_cropped_while_this_one_is_in_use(tiny_openai, sample, device):
    task = Task(Engine(tiny_openai, device), sample.classes)
    parts = [sample.images[start : start + 5] for start in (0, 5, 10)]
    was_read = [threading.Event() for _ in parts]

    def watched(part, event):
        return Batch(task, Images(part, lambda item: event.set() or as_stored(item)))

    ahead = batches._cropped_ahead(map(watched, parts, was_read))
    for number, (batch, part) in enumerate(zip(ahead, parts, strict=True)):
        assert all(event.wait(30) for event in was_read[: number + 2])
        assert not any(event.is_set() for event in was_read[number + 2 :])
        assert torch.equal(batch.pixels, Batch(task, part).pixels)
