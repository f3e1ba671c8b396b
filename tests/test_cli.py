"""The command line, on a tiny random CLIP."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from clipartt_nb.cli import main
from clipartt_nb.runs.records import read_record


def test_json_is_one_object_with_the_mean_over_seeds(tiny, capsys):
    command = "evaluate --method clipartt --dataset sample --corruption fog --severity 2 --limit 20"
    options = "--seeds 0,1,2 --top-k 2 --steps 2 --json --backbone"
    assert main([*command.split(), *options.split(), tiny]) == 0
    result = json.loads(capsys.readouterr().out)
    records = [read_record(path) for path in Path("results").rglob("*.json")]
    assert sorted(record.request.split.seed for record in records) == [0, 1, 2]
    assert (records[0].request.settings["top_k"], records[0].request.split.severity) == (2, 2)
    for name in ("accuracy", "zero_shot_accuracy"):
        assert result[name] == pytest.approx(np.mean([getattr(record, name) for record in records]))
    assert (result["images"], result["source"]) == (20, "demo") and "seconds" in result


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("evaluate --method tnet --dataset sample", "did you mean 'tent'"),
        ("evaluate --method tent --dataset cifar", "unknown name 'cifar'"),
        ("evaluate --method tent --dataset sample --top-k 2", "unknown setting 'top_k'"),
        ("evaluate --method tent --dataset sample --corruption fog --severity 6", "severity"),
        ("evaluate --method tent --dataset sample --severity 2", "needs a corruption"),
        ("evaluate --method tent --dataset sample --limit 0", "limit"),
        ("evaluate --method tent --dataset sample --seeds a", "seeds"),
        ("evaluate --method tent --dataset sample --device cuda:99", "not available"),
        ("evaluate --method tent --dataset cifar100", "save it as"),
        ("reproduce clipartt-table-88", "did you mean 'clipartt-table-8'"),
        ("reproduce all --output-dir file/below", "cannot write to file/below"),
        ("benchmark --classes 1001", "from 2 to 1000"),
        ("benchmark --methods difftpt --images 1", "no plain version"),
        ("benchmark-suite stage", "did you mean 'stages'"),
        ("data cifar", "unknown name 'cifar'"),
    ],
)
def test_mistakes_end_in_one_line(command, message, capsys):
    Path("file").touch()
    assert main(command.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_help_does_not_import_torch():
    program = "import sys, clipartt_nb.cli; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)
