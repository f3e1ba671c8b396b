"""Every file benchmark on a small tree in its real layout, and archives from a local server."""

import hashlib
import json
import shutil
from dataclasses import replace
from pathlib import Path

import nbformat
import pandas as pd
import pytest
from PIL import Image

from clipartt_nb.cli import main
from clipartt_nb.data import benchmarks
from clipartt_nb.data.benchmarks import FILE_SETS
from clipartt_nb.data.catalog import Split, load_clean, load_split
from clipartt_nb.data.layouts import split_file
from clipartt_nb.download import MissingDataError
from clipartt_nb.engine.task import Engine
from clipartt_nb.files import Storage
from clipartt_nb.methods.registry import make_method
from clipartt_nb.runs import evaluate
from clipartt_nb.runs.records import read_record
from clipartt_nb.sweep.notebooks import notebook_path

# The image folder and split file that TDA and CoOp expect.
COOP = {
    "caltech101": ("caltech-101/101_ObjectCategories", "Caltech101"),
    "cars": ("stanford_cars", "StanfordCars"),
    "dtd": ("dtd/images", "DescribableTextures"),
    "eurosat": ("eurosat/2750", "EuroSAT"),
    "flowers102": ("oxford_flowers/jpg", "OxfordFlowers"),
    "food101": ("food-101/images", "Food101"),
    "pets": ("oxford_pets/images", "OxfordPets"),
    "sun397": ("sun397/SUN397", "SUN397"),
    "ucf101": ("ucf101/UCF-101-midframes", "UCF101"),
}
# The root, and two class folders with their true labels and names.
GOLDFISH, TOILET_PAPER = (1, "goldfish"), (999, "toilet paper")
FOLDERS = {
    "imagenet": ("imagenet/images/val", {"n01443537": GOLDFISH, "n15075141": TOILET_PAPER}),
    "imagenet-train": ("imagenet/images/train", {"n01443537": GOLDFISH, "n15075141": TOILET_PAPER}),
    "imagenet-sketch": (
        "imagenet-sketch/images",
        {"n01443537": GOLDFISH, "n15075141": TOILET_PAPER},
    ),
    "imagenet-v2": (
        "imagenetv2/imagenetv2-matched-frequency-format-val",
        {"2": (2, "great white shark"), "10": (10, "brambling")},
    ),
    "imagenet-a": (
        "imagenet-adversarial/imagenet-a",
        {"n01498041": (0, "stingray"), "n12267677": (199, "acorn")},
    ),
    "imagenet-r": (
        "imagenet-rendition/imagenet-r",
        {"n01443537": (0, "goldfish"), "n12267677": (199, "acorn")},
    ),
    "visda-train": ("train", {"aeroplane": (0, "aeroplane"), "truck": (11, "truck")}),
    "visda-validation": ("validation", {"bus": (2, "bus"), "train": (10, "train")}),
}


def draw(path, shade):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("L", (40, 30), shade).save(path, "JPEG")


def build(name, root):
    """Write a set of two images. Returns each one's path with its label and class name."""
    if name in COOP:
        folder, title = COOP[name]
        truth = {f"{folder}/a/1.jpg": (1, "sea lion"), f"{folder}/b/1.jpg": (0, "Forest")}
        test = [["b/1.jpg", 0, "Forest"], ["a/1.jpg", 1, "sea_lion"]]
        split = {"train": [["absent.jpg", 2, "ant"]], "val": test[:1], "test": test}
        texts = {f"{folder.split('/')[0]}/split_zhou_{title}.json": json.dumps(split)}
    elif name == "aircraft":
        truth = {
            "fgvc_aircraft/images/07.jpg": (1, "Cessna 172"),
            "fgvc_aircraft/images/08.jpg": (0, "F/A-18"),
        }
        texts = {
            "fgvc_aircraft/variants.txt": "F/A-18\r\nCessna 172\r\n",
            "fgvc_aircraft/images_variant_test.txt": "07 Cessna 172\n08 F/A-18\n\n",
        }
    elif name == "visda-test":
        truth = {"test/trunk01/a.jpg": (3, "car"), "test/trunk02/b.jpg": (4, "horse")}
        texts = {"image_list.txt": "trunk01/a.jpg 3\ntrunk02/b.jpg 4\n"}
    else:
        folder, classes = FOLDERS[name]
        truth = {f"{folder}/{subfolder}/x.JPEG": label for subfolder, label in classes.items()}
        texts = {f"{folder}/README.txt": "not a class"}
    for number, file in enumerate(truth):
        draw(root / file, 100 * number + len(name))
    for file, text in texts.items():
        (root / file).write_text(text)
    return {root / file: label for file, label in truth.items()}


@pytest.fixture
def small(monkeypatch):
    """Every benchmark is complete at two images."""
    for name, files in FILE_SETS.items():
        monkeypatch.setitem(FILE_SETS, name, replace(files, size=files.size and 2))


@pytest.mark.parametrize("name", [*COOP, "aircraft", *FOLDERS, "visda-test"])
def test_each_layout(name, storage, request):
    truth = build(name, storage.data_dir)
    with pytest.raises(MissingDataError, match=f"{name} is incomplete: .* gives 2 images and not"):
        load_clean(name, storage)
    request.getfixturevalue("small")
    before = set(Path().rglob("*"))
    data = load_clean(name, storage)
    found = zip(data.images, data.labels, strict=True)
    assert {path: (label, data.classes[label]) for path, label in found} == truth
    assert set(Path().rglob("*")) == before, "the data root may be read-only"


def test_a_missing_or_damaged_image_stops_the_run(small, storage, tiny, capsys):
    first, _ = build("dtd", storage.data_dir)
    command = ["evaluate", "--method", "tda", "--dataset", "dtd", "--backbone", tiny]
    first.write_bytes(first.read_bytes()[:200])
    assert main(command) == 1 and f"cannot read {first}" in capsys.readouterr().err
    first.unlink()
    assert main(command) == 1 and "lacks 1 of 2 images" in capsys.readouterr().err
    assert not list(Path().rglob("results/**/*.json"))


def test_copies_agree_until_a_file_changes(small, storage, tmp_path):
    build("pets", storage.data_dir)
    first, _ = build("pets", tmp_path / "copy")

    def fingerprints():
        roots = storage, Storage(tmp_path / "copy")
        return {load_split(Split(dataset="pets"), root).fingerprint() for root in roots}

    assert len(fingerprints()) == 1
    draw(first, 255)
    assert len(fingerprints()) == 2


@pytest.mark.parametrize(
    ("name", "format"),
    [("eurosat", "zip"), ("dtd", "gztar"), ("imagenet-a", "tar"), ("caltech101", "zip")],
)
def test_download(name, format, small, site, publish, storage, tmp_path, monkeypatch, capsys):
    build(name, tmp_path / "source")
    origin, packed = FILE_SETS[name].origin, tmp_path / "packed"
    shutil.copytree(tmp_path / "source" / origin.folder, packed / origin.member)
    if origin.inner:
        shutil.make_archive(
            tmp_path / "outer" / origin.inner.removesuffix(".tar.gz"), "gztar", packed
        )
        packed = tmp_path / "outer"
    file = publish(Path(shutil.make_archive(site / "archive", format, packed)).name)
    monkeypatch.setitem(
        FILE_SETS, name, replace(FILE_SETS[name], origin=replace(origin, file=file))
    )
    for split in (tmp_path / "source").rglob("split_zhou_*.json"):
        served = publish(Path(shutil.copy(split, site / "split_zhou_x.json")).name)
        monkeypatch.setattr(benchmarks, "_MIRROR", served.url.rpartition("/")[0])
        checksum = hashlib.sha256(split.read_bytes()).hexdigest()
        monkeypatch.setitem(benchmarks._SPLIT_FILES, COOP[name][1], ("x", checksum))

    assert main(["data", name]) == 0
    assert "present: 2 images" in capsys.readouterr().out
    assert not (storage.downloads / file.name).exists() and not storage.data_dir.exists()
    shutil.rmtree(site)
    assert main(["data", name]) == 0


def test_the_list_checks_counts_and_gives_steps(storage, capsys):
    build("dtd", storage.data_dir)
    assert main(["data"]) == 0
    lines = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert "gives 2 images and not 1692" in lines["dtd"]
    assert "clipartt data pets" in lines["pets"]
    assert str(storage.data_dir / "ucf101" / "UCF-101-midframes") in lines["ucf101"]
    assert main(["data", "ucf101"]) == 1 and "cannot be downloaded" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "classes"),
    [("dtd", 47), ("flowers102", 102), ("pets", 37), ("cars", 196), ("ucf101", 101)],
)
def test_real_split_files(name, classes, shared):
    listing = split_file(shared / "data" / "splits" / f"split_zhou_{COOP[name][1]}.json", "test")
    assert (len(listing.labels), len(listing.classes)) == (FILE_SETS[name].size, classes)


@pytest.mark.parametrize("number", [3, 12])
def test_the_visda_notebooks_run_from_files_to_verdicts(
    number, small, storage, tiny_openai, monkeypatch
):
    for name in ("visda-train", "visda-test"):
        build(name, storage.data_dir)
    monkeypatch.setattr(evaluate, "load_engine", lambda *_: Engine(tiny_openai, "cpu", "fp32"))
    variables = {}
    for cell in nbformat.read(notebook_path(f"clipartt-table-{number}"), 4).cells:
        if cell.cell_type == "code":
            exec(cell.source.replace("profile = None", "profile = 'sample'"), variables)
    cells = pd.read_csv(f"reports/clipartt-table-{number}.csv")
    assert len(cells) == {3: 6, 12: 36}[number] and (cells["images"] == 2).all()
    verdicts = pd.read_csv(f"reports/clipartt-table-{number}.verdicts.csv")["Verdict"]
    assert len(verdicts) and not any(verdict.startswith("data missing") for verdict in verdicts)


def test_visda_reports_each_class(small, storage, tiny, capsys):
    build("visda-validation", storage.data_dir)
    command = "evaluate --method zero-shot --dataset visda-validation --json --backbone"
    assert main([*command.split(), tiny]) == 0
    result = json.loads(capsys.readouterr().out)
    (record,) = map(read_record, Path("results").rglob("*.json"))
    names = [record.classes[label] for label in record.labels]
    assert dict(result["class_accuracy"]) == {
        name: 100 * correct for name, correct in zip(names, record.correct, strict=True)
    }
    assert sorted(names) == ["bus", "train"]


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("tda", {"views": 64, "alpha": 2, "beta": 5}),
        ("taea", {"views": 64}),
        ("tpt", {"views": 64, "augmix": False}),
        ("tip-adapter", {"source": "imagenet-train"}),
    ],
)
def test_imagenet_a_follows_each_protocol(method, settings, small, storage, tiny):
    for name in ("imagenet-a", "imagenet-train"):
        build(name, storage.data_dir)
    arguments = ["--method", method, "--dataset", "imagenet-a", "--backbone", tiny]
    assert main(["evaluate", *arguments]) == 0
    (record,) = map(read_record, Path("results").rglob("*.json"))
    assert settings.items() <= record.request.settings.items()
    assert len(record.inputs.templates) == (1 if method == "tpt" else 7)


def test_visdas_protocol():
    methods = [make_method("clipartt").for_dataset(f"visda-{part}") for part in ("train", "test")]
    assert [(method.top_k, method.learning_rate) for method in methods] == [(5, 1e-4), (5, 1e-3)]


@pytest.mark.slow
def test_table_1_computes_through_papermill(shared):
    options = ["--limit", "6", "--rows", "EuroSAT,DTD", "--columns", "CLIP,TDA,TAEA"]
    assert main(["reproduce", "taea-table-1", *options, "--data-dir", str(shared / "data")]) == 0
    cells = pd.read_csv("reports/taea-table-1.csv").dropna(subset="accuracy")
    assert cells["method"].tolist() == ["CLIP", "TDA", "TAEA"] * 2
    assert set(cells["row"]) == {"EuroSAT"}
    assert "Data missing: DTD" in Path("reports/taea-table-1.md").read_text()
