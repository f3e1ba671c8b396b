"""The committed records, against the paper and against a fresh run."""

import numpy as np
import pytest
from conftest import REPOSITORY

from clipartt_nb.data.catalog import Split
from clipartt_nb.files import Storage
from clipartt_nb.methods.lame import Lame
from clipartt_nb.methods.zero_shot import ZeroShot
from clipartt_nb.runs.evaluate import Evaluator
from clipartt_nb.runs.records import RecordStore, Request, read_record

COMMITTED = RecordStore(REPOSITORY / "results")


def committed(method, split):
    return COMMITTED.answers(Request.of(method, "ViT-B/32", split))[0]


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


def test_a_cell_of_table_8_repeats(shared):
    split = Split(dataset="cifar10", corruption="snow", limit=128)
    fresh = Evaluator(precision="fp32", storage=Storage(shared / "data")).run(Lame(), split)
    assert np.equal(fresh.predictions, committed(Lame(), split).predictions).sum() >= 126
