"""Loaders and downloads, on small sets in the real layouts and a local server."""

import pickle
import tarfile
from dataclasses import replace

import numpy as np
import pytest
from conftest import checksum

from clipartt_nb.cli import main
from clipartt_nb.data import cifar
from clipartt_nb.data.catalog import Split, load_clean, load_split
from clipartt_nb.data.corruptions import ALL_CORRUPTIONS
from clipartt_nb.download import MissingDataError, fetch
from clipartt_nb.files import Storage

SIZE = 12
IMAGES = np.random.default_rng(0).integers(256, size=(SIZE, 32, 32, 3), dtype=np.uint8)
LABELS = np.arange(SIZE) % 3
CLASSES = ["cat", "pickup_truck", "ship"]


def pack(site, archive, folder):
    with tarfile.open(site / archive, "w:gz" if archive.endswith("gz") else "w") as tar:
        tar.add(site / folder, folder)


@pytest.fixture(params=["cifar10", "cifar100"])
def dataset(request, site, publish, monkeypatch):
    """The name of a CIFAR set whose files are small ones on the local server."""
    real = cifar.CIFAR[request.param]
    test, names = site / real.test_file[0], site / real.names_file[0]
    test.parent.mkdir()
    rows = IMAGES.transpose(0, 3, 1, 2).reshape(SIZE, -1)
    prefix = {"cifar10": "", "cifar100": "fine_"}[request.param]
    test.write_bytes(pickle.dumps({"data": rows, f"{prefix}labels": LABELS.tolist()}))
    names.write_bytes(pickle.dumps({f"{prefix}label_names": CLASSES}))
    pack(site, real.archive.name, test.parent.name)

    # Every pixel of an official file holds its row number. Its labels are not the clean set's.
    corrupted = site / real.corrupted_folder
    corrupted.mkdir()
    numbered = np.broadcast_to(np.arange(5 * SIZE, dtype=np.uint8), (3, 32, 32, 5 * SIZE)).T
    for name in ALL_CORRUPTIONS:
        np.save(corrupted / f"{name}.npy", numbered)
    np.save(corrupted / "labels.npy", np.arange(5 * SIZE, dtype=np.uint8) % 2)
    pack(site, real.corrupted.name, corrupted.name)

    small = replace(
        real,
        archive=publish(real.archive.name),
        corrupted=publish(real.corrupted.name),
        test_file=(real.test_file[0], checksum(test)),
        names_file=(real.names_file[0], checksum(names)),
        size=SIZE,
    )
    monkeypatch.setitem(cifar.CIFAR, request.param, small)
    return request.param


def save_compact(folder, dataset, rows):
    folder.mkdir()
    np.savez(
        folder / f"{dataset}_test.npz", images=IMAGES[rows], labels=LABELS[rows], classes=CLASSES
    )
    return Storage(folder, folder / "cache")


def test_a_download_shows_progress_and_happens_once(site, publish, storage, capsys):
    (site / "file.bin").write_bytes(b"x" * 1000)
    file = publish("file.bin")
    assert fetch(file, storage).read_bytes() == b"x" * 1000
    assert "100%" in capsys.readouterr().err
    (site / "file.bin").unlink()
    assert fetch(file, storage) == storage.downloads / "file.bin"


@pytest.mark.parametrize("fault", ["cut", "changed", "gone", "offline"])
def test_a_failed_download_leaves_nothing_and_says_what_to_do(
    fault, site, publish, storage, monkeypatch
):
    path = site / f"{fault}.bin"
    path.write_bytes(b"x" * 1000)
    file = publish(path.name)
    if fault == "changed":
        path.write_bytes(b"y" * 1000)
    elif fault == "gone":
        path.unlink()
    elif fault == "offline":
        monkeypatch.setenv("CLIPARTT_OFFLINE", "1")
        storage = Storage()
    with pytest.raises(MissingDataError) as error:
        fetch(file, storage)
    assert f"Download {file.url} and save it as {storage.data_dir / file.name}" in str(error.value)
    assert not [path for path in storage.cache_dir.rglob("*") if path.is_file()]


def test_download_gives_the_images_and_keeps_an_npz(dataset, storage):
    loaded = load_clean(dataset, storage)
    pairs = zip(loaded.images, loaded.labels, strict=True)
    assert {image.tobytes(): label for image, label in pairs} == dict(
        zip(map(np.ndarray.tobytes, IMAGES), LABELS, strict=True)
    )
    assert loaded.classes == tuple(CLASSES)
    assert np.array_equal(np.load(storage.downloads / f"{dataset}_test.npz")["images"], IMAGES)
    assert not storage.data_dir.exists()


def test_every_copy_gives_the_same_corrupted_sample(dataset, site, tmp_path, storage):
    copies = [
        storage,  # by download
        Storage(site, tmp_path / "other cache"),  # torchvision's layout
        save_compact(tmp_path / "reversed", dataset, slice(None, None, -1)),
    ]
    split = Split(dataset=dataset, corruption="snow", limit=5)
    assert len({load_split(split, copy, "regenerated").fingerprint() for copy in copies}) == 1


def test_seeds_and_corruptions_get_different_images(dataset, storage):
    splits = [
        Split(dataset=dataset, corruption=name, seed=seed, limit=6)
        for name, seed in [("fog", 0), ("fog", 1), ("snow", 0)]
    ]
    assert len({frozenset(load_split(split, storage).ids) for split in splits}) == 3


def test_a_changed_pickle_is_not_opened(dataset, site, tmp_path):
    (site / cifar.CIFAR[dataset].test_file[0]).write_bytes(pickle.dumps("something else"))
    with pytest.raises(ValueError, match="is damaged or is another file"):
        load_clean(dataset, Storage(site, tmp_path))


def test_an_incomplete_or_cut_npz_is_refused(dataset, tmp_path):
    storage = save_compact(tmp_path / "short", dataset, slice(5))
    with pytest.raises(ValueError, match="should give 12 uint8 images"):
        load_clean(dataset, storage)
    path = storage.data_dir / f"{dataset}_test.npz"
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(ValueError, match="_test.npz is damaged"):
        load_clean(dataset, storage)


def test_official_corruptions_are_used_once_fetched(dataset, storage, capsys):
    split, folder = (
        Split(dataset=dataset, corruption="fog", severity=3),
        cifar.CIFAR[dataset].corrupted_folder,
    )
    assert load_split(split, storage).source == "regenerated"
    with pytest.raises(MissingDataError, match=f"clipartt data {folder}"):
        load_split(split, storage, "official")

    assert main(["data", folder]) == 0
    assert [folder, "present"] in map(str.split, capsys.readouterr().out.splitlines())
    official = load_split(split, storage)
    rows = official.images[:, 0, 0, 0]
    assert official.source == "official"
    assert sorted(rows) == list(range(2 * SIZE, 3 * SIZE))
    assert np.array_equal(official.labels, rows % 2)
    assert np.array_equal(official.ids, rows % SIZE)

    (storage.downloads / folder / "fog.npy").unlink()
    with pytest.raises(MissingDataError, match="fog.npy is missing"):
        load_split(split, storage)


def test_cifar10_1(site, publish, storage, monkeypatch):
    (site / "CIFAR-10.1").mkdir()
    for file, array in zip(cifar.CIFAR10_1_FILES, [IMAGES, LABELS], strict=True):
        np.save(site / file.name, array)
    monkeypatch.setattr(cifar, "CIFAR10_1_FILES", [publish(f.name) for f in cifar.CIFAR10_1_FILES])
    loaded = load_clean("cifar10.1", storage)
    assert (len(loaded), loaded.classes[:2]) == (SIZE, ("airplane", "automobile"))
