"""Many tables at once: their status, local workers, and a real one-node Slurm."""

import os
import shutil
import socket
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from conftest import REPOSITORY

from clipartt_nb.cli import main
from clipartt_nb.data.catalog import Split
from clipartt_nb.methods.registry import make_method
from clipartt_nb.report.grid import Grid, measure
from clipartt_nb.report.options import Options
from clipartt_nb.runs.records import RecordStore
from clipartt_nb.sweep import status, workers
from clipartt_nb.sweep.notebooks import NOTEBOOKS, grids_of


@pytest.fixture
def grid(tiny, monkeypatch):
    """Any table is this one, whose third row has no data."""
    rows = {name: Split(dataset="sample", corruption=name) for name in ("fog", "snow")}
    columns = {
        "CLIP": make_method("zero-shot"),
        "TENT": make_method("tent", batch_size=2, steps=19),
    }
    grid = Grid(rows | {"absent": Split(dataset="dtd")}, columns, tiny)
    for module in (status, workers):
        monkeypatch.setattr(module, "grids_of", lambda table_id: [grid])
    return grid


OPTIONS = Options(profile="sample", precision="fp32", device="cpu", progress=False)


def outcomes(folder):
    store = RecordStore(Path(folder))
    return {store.path(r.request, r.inputs).name: r.predictions for r in store}


@pytest.fixture
def unbroken(grid):
    alone = {"results_dir": Path("alone"), "cache_dir": Path("alone-cache")}
    measure(OPTIONS.model_copy(update=alone), grid)
    assert len(outcomes("alone")) == 4
    return outcomes("alone")


def test_only_the_demo_and_two_figures_have_no_grids():
    without = [name for name in NOTEBOOKS if not grids_of(name)]
    assert without == ["clipartt-figure-3", "clipartt-figure-4", "demo"]
    assert not list(Path().iterdir())


def test_status_counts_cells_and_estimates_from_records(grid):
    assert status.status(["a"], OPTIONS).lines[0] == ["a", "0", "4", "2", "0", "4 untimed runs"]
    measure(OPTIONS.model_copy(update={"rows": ("fog",), "limit": 4}), grid)
    store = RecordStore(Path("results"))
    for record in list(store):
        store.save(record.model_copy(update={"seconds": 60}))
    fog_only = OPTIONS.model_copy(update={"rows": ("fog",), "limit": 4})
    assert status.status(["a"], fog_only).lines[0] == ["a", "2", "0", "0", "4", "--"]
    both = status.status(["a", "b"], OPTIONS)  # four runs of 64 images, at a minute for four
    assert both.lines[-1] == ["all", "0", "8", "4", "0", "64 min"]
    assert "Not on this machine: dtd" in both.caption


def test_status_prefers_the_times_of_this_hardware(grid):
    def time_left():
        return status.status(["a"], OPTIONS).lines[0][-1]

    measure(OPTIONS.model_copy(update={"limit": 4}), grid)
    store = RecordStore(Path("results"))
    records = list(store)
    for record in records:
        store.save(record.model_copy(update={"seconds": 15, "environment": {"device": "H100"}}))
    assert time_left() == "16 min (other hardware)"
    for record in records:
        if record.request.split.corruption == "fog":
            store.save(record.model_copy(update={"seconds": 60}))
    assert time_left() == "64 min"


def test_the_status_command_reads_the_committed_records(capsys):
    assert main(["status", "clipartt-table-8", "--results-dir", str(REPOSITORY / "results")]) == 0
    name, measured, _, missing, *_ = capsys.readouterr().out.splitlines()[2].split()
    assert name == "clipartt-table-8" and int(measured) >= 64 and int(measured) + int(missing) == 85


@pytest.mark.slow
def test_local_workers_write_the_records_of_one_process(unbroken, capsys):
    workers.compute_on_workers(["a"], OPTIONS, 2)
    assert outcomes("results") == unbroken
    assert "dtd is missing" in capsys.readouterr().err


@pytest.mark.slow
def test_two_sweeps_at_once_lose_nothing(unbroken):
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda _: workers.compute_on_workers(["a"], OPTIONS, 2), range(2)))
    assert outcomes("results") == unbroken


def wait_until(condition):
    deadline = time.monotonic() + 180
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def ask(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout.split()


@pytest.fixture
def slurm(monkeypatch, request):
    if not shutil.which("slurmd", path=f"{os.environ['PATH']}:/usr/sbin"):
        stop = pytest.fail if request.config.getoption("--require-shared") else pytest.skip
        stop("needs Debian's slurmctld, slurmd, slurm-client and munge")
    with tempfile.TemporaryDirectory() as folder:  # short, for the sockets' sake
        monkeypatch.setenv("SLURM_CONF", f"{folder}/slurm.conf")
        script = [REPOSITORY / "scripts" / "slurm.sh", folder, free_port(), free_port()]
        with subprocess.Popen(script) as cluster:
            try:
                wait_until(Path(folder, "slurmd.pid").exists)
                wait_until(lambda: ask("sinfo", "--noheader", "--format=%T") == ["idle"])
                yield
            finally:
                cluster.terminate()


def kill_worker(number):
    ours = {"SLURM_CONF": os.environ["SLURM_CONF"], "SLURM_ARRAY_TASK_ID": str(number)}
    for process in psutil.process_iter(["name", "environ"]):
        if (
            ours.items() <= (process.info["environ"] or {}).items()
            and "python" in process.info["name"]
        ):
            process.kill()


@pytest.mark.slow
def test_a_slurm_array_survives_a_killed_worker(slurm, unbroken, storage):
    def sweep():
        workers.compute_on_workers(["a"], OPTIONS, 3, {"partition": "test", "time": "10"})

    with ThreadPoolExecutor() as threads:
        first = threads.submit(sweep)
        wait_until(lambda: first.done() or list(Path("results").glob("*/fog.zero-shot.*")))
        kill_worker(number=1)  # it has finished one of its two runs
        with pytest.raises(ChildProcessError, match="1 of 3 workers failed"):
            first.result()
    assert len(outcomes("results")) == 3
    sweep()
    assert outcomes("results") == unbroken

    with pytest.raises(ChildProcessError, match="did not start.*[Ii]nvalid partition"):
        workers.compute_on_workers(["a"], OPTIONS, 1, {"partition": "absent"})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [("--workers 2 --check", "do not go with --check"), ("--slurm", "needs Slurm's sbatch")],
)
def test_unusable_worker_options(arguments, message, capsys, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert main(["reproduce", "clipartt-table-2", *arguments.split()]) == 1
    assert message in capsys.readouterr().err
