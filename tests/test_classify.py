"""`clipartt classify`, with files as people save them."""

import csv
import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from PIL.ExifTags import Base
from skimage.data import chelsea

from clipartt_nb import Classifier
from clipartt_nb.cli import main
from clipartt_nb.engine.image_tower import ImageTower
from clipartt_nb.folder import classify as command
from clipartt_nb.folder.lists import read_classes, read_labels

CLASSES = ["cat", "pickup_truck", "None", "café"]
NAMES = ["cat/0.png", "cat/1.png", "more/Pickup Truck/é.png", "3.png"]


@pytest.fixture(autouse=True)
def photos(storage, sample, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", Image.MAX_IMAGE_PIXELS)
    for name, image in zip(NAMES, sample.images, strict=False):
        Path("photos", name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(Path("photos", name))


@pytest.fixture
def classify(tiny):
    def run(*options, classes=CLASSES):
        arguments = ["photos", f"--classes={','.join(classes)}", "--out", "out.csv"]
        assert main(["classify", *arguments, "--backbone", tiny, *options]) == 0
        return rows("out.csv")

    return run


def rows(path):
    with Path(path).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("method", ["zero-shot", "tent", "tda"])
def test_the_csv_is_what_python_gives(method, classify, tiny):
    written = classify("--method", method, "--top", "2", "--template", "a {}", "--template", "{}!")
    frame = Classifier(CLASSES, method, tiny, templates=["a {}", "{}!"]).predict("photos", top=2)
    columns = ["path", "label", "confidence", "zero_shot_label", "label_2", "confidence_2"]
    assert list(written[0]) == columns and [row["path"] for row in written] == sorted(NAMES)
    for column in ("label", "zero_shot_label", "label_2"):
        assert [row[column] for row in written] == frame[column].tolist()
    assert [float(row["confidence"]) for row in written] == pytest.approx(
        frame["confidence"], abs=1e-4
    )


def test_labels_are_scored_and_do_not_reach_the_method(classify, capsys):
    unaided = classify("--method", "tent")
    assert "Accuracy on the 3 images" in capsys.readouterr().out  # by their subfolders
    right, wrong = unaided[0], unaided[1]
    other = next(name for name in CLASSES if name != wrong["label"])
    Path("truth.csv").write_text(f"{right['path']},{right['label']}\n{wrong['path']},{other}\n")
    assert classify("--method", "tent", "--labels", "truth.csv") == unaided
    summary = capsys.readouterr().out
    assert "Accuracy on the 2 images" in summary and "50.0  9.5 to 90.5" in summary


def test_a_rerun_encodes_only_what_changed(classify, monkeypatch):
    first, sizes, encode = classify(), [], ImageTower.chunks
    monkeypatch.setattr(ImageTower, "chunks", lambda e, p: sizes.append(len(p)) or encode(e, p))
    assert classify() == first and not sizes
    Image.new("RGB", (9, 9)).save("photos/3.png")
    assert classify()[1:] == first[1:] and sizes == [1]


@pytest.mark.parametrize("method", ["zero-shot", "tent", "tda"])
def test_bad_files_are_listed_every_time_and_change_nothing(method, classify, capsys):
    clean = classify("--method", method)
    Path("photos/empty.jpg").touch()
    Path("photos/gone.jpg").symlink_to("nowhere")
    Path("photos/raw.cr2").touch()
    before = {path: path.read_bytes() for path in Path("photos").rglob("*") if path.is_file()}
    for _ in range(2):
        capsys.readouterr()
        assert classify("--method", method) == clean
        summary = capsys.readouterr().out
        assert "Files skipped: 3." in summary and "gone.jpg" in summary
    assert before == {
        path: path.read_bytes() for path in Path("photos").rglob("*") if path.is_file()
    }


def test_names_stay_text(classify, capsys):
    for name in ("=SUM(1).png", '<img src=x>"&.png', os.fsdecode(b"caf\xe9\x1b.png")):
        Path("photos", name).write_bytes(Path("photos/3.png").read_bytes())
    written = classify("--report", "page.html", "--top", "2", classes=["=1+1", "<b>x</b>"])
    assert len(written) == 7 and "./=SUM(1).png" in [row["path"] for row in written]
    assert {written[0]["label"], written[0]["label_2"]} == {"'=1+1", "<b>x</b>"}
    page = Path("page.html").read_text()
    assert "<img src=x>" not in page and "<b>x</b>" not in page and "&lt;img src=x&gt;" in page
    assert page.count("data:image/jpeg;base64,/9j/") == 14 and "http" not in page[:2000]


def test_ctrl_c_keeps_the_old_output(classify, tiny, monkeypatch):
    first = classify()

    def interrupt(descriptor):
        raise KeyboardInterrupt

    monkeypatch.setattr(os, "fsync", interrupt)
    assert main(["classify", "photos", "--out", "out.csv", "--backbone", tiny]) == 130
    assert rows("out.csv") == first and not list(Path().glob(".*.partial"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("photos/cat", "give --classes"),
        ("absent --classes a,b", "no such folder"),
        ("photos --classes cat", "at least two classes"),
        ("photos --classes names.txt", "no such class file"),
        ("photos --classes a,b --template x", "needs {}"),
        ("photos --classes a,b --method tda --steps 3", "unknown setting 'steps'"),
        ("photos --classes a,b --out photos/3.png", "has an image's name"),
        ("photos --classes a,b --out truth.csv/below", "cannot write to truth.csv"),
        ("photos --classes a,b --out truth.csv --labels truth.csv", "also an input"),
        ("photos --classes a,b --out x --report x", "another output"),
        ("photos --classes a,b --top 0", "at least 1"),
    ],
)
def test_mistakes_are_named_before_the_model_loads(options, message, capsys):
    Path("truth.csv").write_text("3.png,a")
    assert main(["classify", *options.split(), "--backbone", "would not load"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and Path("truth.csv").read_text() == "3.png,a"


def test_limits(classify, capsys, monkeypatch):
    with pytest.raises(ValueError, match="the limit is 50000"):
        Classifier([f"class {number}" for number in range(50_001)], backbone="would not load")
    Image.new("1", (100, 100)).save("photos/large.png")
    monkeypatch.setattr(command, "MAX_PIXELS", 9000)
    assert len(classify()) == 4 and "exceeds limit of 9000 pixels" in capsys.readouterr().out


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffcat\r\npickup_truck\r\n\r\n None \r\ncafé",
        'cat,\n"pickup_truck",\n,\nNone,\ncafé,\n',
        "cat\t\rpickup_truck\t\rNone\t\rcafé\t\r",
        "cat, pickup_truck, None, café,\n",
    ],
)
def test_class_files(text):
    Path("classes.txt").write_bytes(text.encode())
    assert list(command.clean_classes(read_classes("classes.txt"))) == CLASSES


@pytest.mark.parametrize(
    "text",
    [
        "cat/0.png,None\nmore/Pickup Truck/é.png,pickup_truck",
        '\ufeffPath;Label;\r\n"cat\\0.png";None;\r\n;;\r\n'
        "more\\Pickup Truck\\e\u0301.png;Pickup Truck;\r\n",
        "id\tclass\tfilename\n1\tNone\t./cat/0.png\n"
        "2\tpickup truck\tphotos/more/Pickup Truck/é.png\n3\t\t3.png",
    ],
)
def test_label_files(text):
    Path("truth.csv").write_bytes(text.encode())
    truth = read_labels(Path("truth.csv"), Path("photos"), NAMES, CLASSES)
    assert truth == {NAMES[0]: "None", NAMES[2]: "pickup_truck"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"path,label\n3.png,Sea, or Lake", "line 2: 3 columns and not 2"),
        (b"3.png,cta", "line 1: unknown label 'cta' .did you mean 'cat'"),
        (b"3.png,cat\n3.png,None", "line 2: '3.png' is also labelled 'cat'"),
        (b"3.png,cat\n4.png,cat", "line 2: '4.png' is not an image"),
        ("3.png,café".encode("cp1252"), "not UTF-8"),
        (b"path,label\n", "labels no image"),
    ],
)
def test_unusable_label_files(content, message):
    Path("truth.csv").write_bytes(content)
    with pytest.raises(ValueError, match=f"truth.csv.*{message}"):
        read_labels(Path("truth.csv"), Path("photos"), NAMES, CLASSES)


def test_twins_of_a_photograph_get_its_label(sample):
    cat, exif = Image.fromarray(chelsea()), Image.Exif()
    exif[Base.Orientation] = 6
    Path("twins").mkdir()
    for suffix in ("png", "webp", "avif", "heic"):
        cat.save(f"twins/cat.{suffix}")
    cat.convert("CMYK").save("twins/cmyk.jpg")
    cat.transpose(Image.Transpose.ROTATE_90).save("twins/rotated.jpg", exif=exif)
    Image.fromarray(np.asarray(cat.convert("L"), np.uint16) * 257).save("twins/16-bit.png")
    ink = Image.new("RGBA", cat.size)
    ink.putalpha(cat.convert("L").point(lambda grey: 255 - grey))
    ink.save("twins/transparent.png")
    classes = ",".join([*sample.classes, "blank image"])
    assert main(["classify", "twins", "--classes", classes, "--out", "out.csv"]) == 0
    assert [row["label"] for row in rows("out.csv")] == ["cat"] * 8
