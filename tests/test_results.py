"""The committed records, against the paper and against a fresh run."""

from collections import defaultdict

import numpy as np
import pytest
from conftest import REPOSITORY

from clipartt_nb.data.catalog import Split
from clipartt_nb.files import Storage
from clipartt_nb.methods.lame import Lame
from clipartt_nb.methods.taea import Taea
from clipartt_nb.methods.tda import Tda
from clipartt_nb.methods.zero_shot import ZeroShot
from clipartt_nb.runs.evaluate import Evaluator
from clipartt_nb.runs.records import RecordStore, Request, read_record

COMMITTED = RecordStore(REPOSITORY / "results")


def committed(method, split, backbone="ViT-B/32"):
    return COMMITTED.answers(Request.of(method, backbone, split))[0]


def test_every_record_opens_and_is_under_its_key():
    paths = list(COMMITTED.folder.rglob("*.json"))
    assert len(paths) > 60
    for path in paths:
        record = read_record(path)
        assert COMMITTED.path(record.request, record.inputs) == path


@pytest.mark.parametrize(
    ("dataset", "paper", "tolerance"), [("cifar10", 88.74, 0.4), ("cifar100", 61.68, 0.6)]
)
def test_zero_shot_on_a_whole_test_set(dataset, paper, tolerance, shared):
    record = committed(ZeroShot(), Split(dataset=dataset))
    assert len(record.correct) == 10_000
    assert record.accuracy == pytest.approx(paper, abs=tolerance)

    evaluator = Evaluator(precision="fp32", storage=Storage(shared / "data"))
    fresh = evaluator.run(ZeroShot(), Split(dataset=dataset, limit=64))
    assert fresh.image_ids == record.image_ids[:64]
    assert fresh.predictions == record.predictions[:64]


def test_caltech101_with_rn50():
    tda, taea = (
        np.mean(
            [
                committed(method, Split(dataset="caltech101", seed=n), "RN50").accuracy
                for n in range(3)
            ]
        )
        for method in (Tda(), Taea())
    )
    assert tda == pytest.approx(89.70, abs=0.5) and taea >= 86.9


@pytest.mark.slow
def test_the_start_of_a_committed_stream_repeats(shared):
    split = Split(dataset="caltech101")
    evaluator = Evaluator(backbone="RN50", storage=Storage(shared / "data"))
    fresh = evaluator.run(Tda(), split.model_copy(update={"limit": 200}))
    assert (
        np.equal(fresh.predictions, committed(Tda(), split, "RN50").predictions[:200]).sum() >= 196
    )


def test_a_cell_of_table_8_repeats(shared):
    split = Split(dataset="cifar10", corruption="snow", limit=128)
    fresh = Evaluator(precision="fp32", storage=Storage(shared / "data")).run(Lame(), split)
    assert np.equal(fresh.predictions, committed(Lame(), split).predictions).sum() >= 126


def test_table_13s_three_guesses_are_different_classes():
    guesses = defaultdict(list)
    for record in map(read_record, COMMITTED.folder.glob("*/*.nth-guess.*.json")):
        guesses[record.request.split].append(record.predictions)
    assert len(guesses) == 32
    for runs in guesses.values():
        assert all(len(set(image)) == 3 for image in zip(*runs, strict=True))
