"""From records to tables, directly and through papermill."""

import re
import shutil
import time
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import nbformat
import numpy as np
import pandas as pd
import papermill
import pytest
from conftest import REPOSITORY
from scipy import stats

from clipartt_nb.cli import main
from clipartt_nb.data.catalog import Split
from clipartt_nb.engine import precision
from clipartt_nb.engine.norm_tuning import Tuner
from clipartt_nb.methods import clipartt
from clipartt_nb.methods.registry import make_method
from clipartt_nb.report.claims import Claim
from clipartt_nb.report.exhibit import Report
from clipartt_nb.report.grid import Grid, corruption_rows, measure
from clipartt_nb.report.intervals import accuracy_estimate, gain_estimate
from clipartt_nb.report.options import Options
from clipartt_nb.report.summary import summarise
from clipartt_nb.report.table import Table, published
from clipartt_nb.runs import batches
from clipartt_nb.runs.check import NothingToCheckError
from clipartt_nb.runs.records import Inputs, Record, RecordStore, Request, read_record
from clipartt_nb.sweep.notebooks import NOTEBOOKS

ROWS = corruption_rows("cifar10")
GRID = Grid(
    ROWS,
    {"CLIP": make_method("zero-shot"), "TENT": make_method("tent"), "TPT": make_method("tpt")},
    averaged=list(ROWS),
)


def store(row, source="regenerated", seed=0, correct=(1, 1, 1, 0), method="tent", precision="fp32"):
    """A made-up record on four images, of which zero-shot gets one right."""
    split = ROWS[row].model_copy(update={"limit": 4, "seed": seed})
    record = Record(
        request=Request.of(make_method(method), "ViT-B/32", split),
        inputs=Inputs(weights="", precision=precision, templates=[], source=source, images=""),
        environment={},
        finished=datetime.now(UTC),
        seconds=0,
        image_ids=range(4),
        classes=["wrong", "right"],
        labels=[1] * 4,
        predictions=correct,
        zero_shot_correct=[1, 0, 0, 0],
    )
    RecordStore(Path("results")).save(record)


def render(**options):
    return Table(
        *measure(Options(compute=False, limit=4, **options), GRID), published("clipartt_table_08")
    )


@pytest.mark.parametrize("seed", range(5))
def test_intervals_equal_scipys(seed):
    after, before = np.random.default_rng(seed).integers(2, size=(2, 60))
    wilson = stats.binomtest(int(after.sum()), 60).proportion_ci(method="wilson")
    paired = stats.ttest_rel(after, before).confidence_interval()
    assert accuracy_estimate(after, range(60))[1:] == pytest.approx(100 * np.array(wilson))
    assert gain_estimate(after, before, range(60))[1:] == pytest.approx(100 * np.array(paired))


def test_the_average_needs_all_fifteen_rows_of_one_kind():
    for row in list(ROWS)[1:]:
        store(row)
    assert np.isnan(render().cells.loc[("Average", "TENT"), "accuracy"])
    store("Gaussian noise", "official", correct=[0] * 4)
    assert np.isnan(render().cells.loc[("Average", "TENT"), "accuracy"])
    store("Gaussian noise", correct=[0] * 4)
    average = render(corruptions="regenerated").cells.loc["Average", "TENT"]
    assert average[["accuracy", "gain", "images"]].tolist() == pytest.approx([70, 45, 60])


def test_a_table_keeps_to_the_precision_that_most_of_its_runs_have():
    store("Fog")
    store("Fog", precision="bf16")
    assert set(render().cells["precision"].dropna()) == {"fp32"}
    store("Fog", precision="bf16", method="zero-shot")
    assert set(render().cells["precision"].dropna()) == {"bf16"}


def test_a_cell_needs_every_seed():
    store("Fog")
    assert render(seeds="0,1").cells["accuracy"].isna().all()
    store("Fog", seed=1, correct=[0, 0, 0, 1])
    assert render(seeds="0,1").cells.loc[("Fog", "TENT"), "accuracy"] == 50


def test_published_values_never_fill_a_measured_cell():
    store("Fog")
    table = render()
    assert table.cells["accuracy"].count() == 1
    fog = next(line for line in table.accuracies().render("github").splitlines() if "Fog" in line)
    cells = [cell.strip() for cell in fog.split("|")[2:-1]]
    assert cells == ["4 regenerated", "--", "67.04", "75.00 [30.1, 95.4]", "77.39", "--", "64.31"]
    assert "not the official files" in table.caption and "subset" in table.caption


@pytest.fixture
def small_grid(tiny):
    rows = {"Gaussian noise": Split(dataset="sample", corruption="gaussian_noise")}
    return Grid(
        rows, {"CLIPArTT": make_method("clipartt", batch_size=16, learning_rate=0.02)}, tiny
    )


def test_a_check_passes_until_the_loss_is_broken(small_grid, monkeypatch, capsys):
    with pytest.raises(NothingToCheckError):
        measure(Options(check=True), small_grid)
    measure(Options(), small_grid)
    before = {path: path.read_bytes() for path in Path("results").rglob("*.json")}
    measure(Options(check=True), small_grid)
    assert "Checked 1 run" in capsys.readouterr().err

    loss = clipartt.clipartt_loss
    monkeypatch.setattr(clipartt, "clipartt_loss", lambda *arguments: -loss(*arguments))
    with pytest.raises(
        ValueError, match=r"clipartt on sample gaussian_noise.* of 64 labels changed"
    ):
        measure(Options(check=True), small_grid)
    assert before == {path: path.read_bytes() for path in Path("results").rglob("*.json")}


def test_a_machine_without_bfloat16_keeps_the_current_records_of_one_with_it(
    small_grid, monkeypatch
):
    def run(**options):
        (found,) = measure(Options(limit=4, **options), small_grid)
        return found.cells["Gaussian noise", "CLIPArTT"][0]

    theirs = run(precision="bf16")
    monkeypatch.setattr(precision, "has_fast_bf16", lambda device: False)
    assert run() == theirs and len(list(RecordStore(Path("results")))) == 1

    stale = theirs.model_copy(
        update={"inputs": theirs.inputs.model_copy(update={"weights": "old"})}
    )
    RecordStore(Path("stale")).save(stale)
    assert run(results_dir="stale").inputs == theirs.inputs.model_copy(update={"precision": "fp32"})
    assert run(precision="fp32").inputs.precision == "fp32"


def test_a_time_limit_stops_between_batches_and_resumes(small_grid, monkeypatch):
    sizes, predict = [], batches._predict
    monkeypatch.setattr(
        batches, "_predict", lambda *args: sizes.append(len(args[1])) or predict(*args)
    )
    monkeypatch.setattr(time, "monotonic", lambda: 40 * len(sizes))  # each batch takes 40 seconds
    (stopped,) = measure(Options(time_limit=1), small_grid)
    assert not stopped.cells and sizes == [16, 16]
    (resumed,) = measure(Options(time_limit=5), small_grid)
    assert len(resumed.cells) == 1 and sizes == [16] * 4


@pytest.mark.parametrize("name", ["tent", "clipartt"])
def test_step_counts_share_one_tuning_and_equal_separate_runs(small_grid, name, monkeypatch):
    method = make_method(name, batch_size=16, learning_rate=0.02)
    grid = replace(small_grid, columns={str(n): method.changed(steps=n) for n in (2, 1, 4, 6)})
    options = Options(limit=32, precision="fp32", columns="1,2,4")
    (separate,) = measure(options.model_copy(update={"results_dir": Path("separate")}), grid)
    updates, step = [], Tuner.step
    monkeypatch.setattr(Tuner, "step", lambda tuner: updates.append(step(tuner)))
    (shared,) = measure(options, replace(grid, shares_steps=True))

    def outcomes(found):
        timing = {"finished", "seconds"}
        return {place: cell[0].model_dump(exclude=timing) for place, cell in found.cells.items()}

    assert len(updates) == 2 * 4  # two batches; the six steps were not asked for
    assert outcomes(shared) == outcomes(separate)
    assert len({tuple(cell[0].predictions) for cell in shared.cells.values()}) == 3


def test_names_stay_text():
    table = Table(*measure(Options(compute=False), Grid(ROWS, {"<b>&_%": make_method("tent")})))
    page = Report(Path(), "table").show("Title", table.accuracies("<b>&_%"))._repr_html_()
    assert "<b>" not in page and page.count("&lt;b&gt;&amp;") == 2
    assert Path("table.tex").read_text().count(r"\&\_\%") == 2


def test_rows_of_other_sizes_count_equally_in_an_average():
    store("Fog", correct=[1] * 4)
    (small,) = map(read_record, Path("results").rglob("*.json"))
    lists = {"labels": [1] * 40, "predictions": [0] * 40, "zero_shot_correct": [0] * 40}
    large = small.model_copy(update=lists | {"image_ids": list(range(4, 44))})
    assert summarise([small, large])["accuracy"] == pytest.approx(50)
    assert summarise([small, large])["gain"] == pytest.approx(37.5)


def test_a_claim_pairs_two_methods_on_the_same_images():
    store("Fog", correct=[1, 1, 1, 0])
    store("Fog", correct=[1, 0, 0, 0], method="zero-shot")
    table = render()
    assert Claim(table, "TENT", "CLIP", "Fog").measured().value == 50
    assert Claim(table, "TENT", "CLIP", "Fog").line()[2:] == [
        "+10.35",
        "too few images to tell, on regenerated corruptions",
    ]
    assert Claim(table, "TENT", "CLIP").line() == [
        "TENT beats CLIP: Average, cifar10, ViT-B/32",
        "--",
        "+8.34",
        "data missing: 1 of 15 rows",
    ]


@pytest.mark.parametrize("table", ["1_rn50", "1_vit", "2_rn50", "2_vit"])
def test_taeas_figures_match_their_printed_averages(table):
    paper = published(f"taea_table_{table}")
    errors = (paper.drop("Average").mean() - paper.loc["Average"]).abs()
    misprinted = ["DiffTPT"] if table.endswith("vit") else []  # listed in papers/README.md
    assert errors.index[errors > 0.011].tolist() == misprinted


def prose(name):
    return (REPOSITORY / name).read_text()


def test_render_only_writes_every_form_from_the_committed_records(capsys):
    shutil.copytree(REPOSITORY / "results", "results")
    assert main(["reproduce", "clipartt-table-8", "--render-only"]) == 0
    suffixes = {path.suffix for path in Path("reports").iterdir()}
    assert suffixes == {".ipynb", ".html", ".csv", ".tex", ".md"}
    assert capsys.readouterr().out.strip() in prose("docs/results.md")
    average = pd.read_csv("reports/clipartt-table-8.csv", index_col=[0, 1]).loc["Average"]
    assert (
        f"{average['accuracy']['CLIPArTT']:.2f} ["
        in Path("reports/clipartt-table-8.html").read_text()
    )
    for name in ("CLIP", "LAME", "TENT", "CLIPArTT"):
        assert f"{average['accuracy'][name]:.2f}" in prose("README.md")


@pytest.mark.slow
def test_every_notebook_renders_and_the_manual_is_current():
    shutil.copytree(REPOSITORY / "results", "results")
    assert main(["reproduce", "all", "--render-only"]) == 0
    pages = list(Path("reports").glob("*.md"))
    assert len(pages) == len(NOTEBOOKS)  # the claims in place of the demo
    manual = (
        prose("docs/results.md") + prose("docs/results-taea.md") + prose("docs/results-auto.md")
    )
    lines = {line for page in pages for line in page.read_text().splitlines()}
    quoted = [line for line in manual.splitlines() if re.search(r"\|.*\d \[[-+\d]", line)]
    assert len(quoted) > 40 and not set(quoted) - lines
    assert Path("reports/taea-readings.md").read_text() in manual
    assert Path("reports/auto-safety.md").read_text() in manual
    claims = pd.read_csv("reports/claims.csv")
    assert len(claims) == sum(len(pd.read_csv(p)) for p in Path("reports").glob("*.verdicts.csv"))
    (headline,) = set(re.findall(r"Of \d+ claims[^.]*", Path("reports/claims.html").read_text()))
    assert headline in prose("README.md").replace("\n", " ")


@pytest.mark.slow
def test_among_several_tables_one_without_data_is_drawn_empty(capsys):
    store("Gaussian noise")
    assert main(["reproduce", "clipartt-table-3", "clipartt-table-8", "--limit", "4"]) == 0
    assert "visda-test is missing" in capsys.readouterr().err
    assert pd.read_csv("reports/clipartt-table-3.csv")["accuracy"].isna().all()


@pytest.mark.parametrize(
    "path", sorted(REPOSITORY.glob("nbs/tables/clipartt*.csv")), ids=lambda p: p.stem
)
def test_clipartts_figures_match_their_printed_averages(path):
    paper = published(path.stem)
    assert paper.notna().all(axis=None)
    if "Average" in paper.index:
        assert np.allclose(paper.loc[list(ROWS)].mean(), paper.loc["Average"], atol=0.005, rtol=0)


def test_table_8_computes_on_real_data_and_goes_on_without_some(shared, capsys):
    options = ["--limit", "2", "--rows", "CIFAR-10.1,Frost", "--data-dir", str(shared / "data")]
    assert main(["reproduce", "clipartt-table-8", *options]) == 0
    cells = pd.read_csv("reports/clipartt-table-8.csv").dropna(subset="accuracy")
    assert cells["method"].tolist() == ["CLIP", "LAME", "TENT", "TPT", "CLIPArTT"]
    assert set(cells["row"]) == {"Frost"} and len(list(Path("results").rglob("*.json"))) == 5
    printed = capsys.readouterr()
    assert "Data missing: CIFAR-10.1" in printed.out and "cifar10.1_v6_data.npy" in printed.err
    notebook = nbformat.read("reports/clipartt-table-8.ipynb", 4)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert outputs and all(output.output_type != "stream" for output in outputs)


def test_a_table_with_no_data_at_all_fails(capsys):
    assert main(["reproduce", "clipartt-table-8"]) == 1
    assert "save it as" in capsys.readouterr().err.splitlines()[-1]


def test_plain_papermill_rejects_a_misspelt_parameter():
    notebook = str(REPOSITORY / "nbs" / "tables" / "clipartt_table_08.ipynb")
    with pytest.raises(papermill.PapermillExecutionError, match="did you mean 'limit'"):
        papermill.execute_notebook(
            notebook, None, {"limt": 4, "compute": False}, progress_bar=False
        )
