import gzip
import hashlib
import pickle
import struct
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import torchvision
from PIL import Image
from support import served

from sw_lightning.datamodules import CIFARDataModule, ImageFlowDataModule, open_labelled

PIXELS = np.random.default_rng(0).integers(256, size=(12, 32, 32, 3), dtype=np.uint8)
IMAGES, LABELS = torch.from_numpy(PIXELS).permute(0, 3, 1, 2) / 255, np.arange(12) // 4


def md5(path):
    return hashlib.md5(Path(path).read_bytes()).hexdigest()


@pytest.mark.parametrize("variant", [10, 100])
def test_cifar_downloads_through_torchvision(variant, monkeypatch, tmp_path):
    kind = getattr(torchvision.datasets, f"CIFAR{variant}")
    inner, batch = (
        Path(kind.base_folder),
        {"data": PIXELS.transpose(0, 3, 1, 2).reshape(12, -1), "labels": list(LABELS)},
    )
    inner.mkdir()
    (inner / "batch").write_bytes(pickle.dumps(batch))
    (inner / "meta").write_bytes(pickle.dumps({"names": list("abc")}))
    with tarfile.open(kind.filename, "w:gz") as archive:
        archive.add(inner)
    with pytest.raises(FileNotFoundError, match="no complete CIFAR"):
        CIFARDataModule(tmp_path, variant).setup()  # a file with the wrong checksum is not opened
    with served(tmp_path) as url:
        listed = [["batch", md5(inner / "batch")]]
        meta = {"filename": "meta", "key": "names", "md5": md5(inner / "meta")}
        local = {"url": f"{url}/{kind.filename}", "tgz_md5": md5(kind.filename), "meta": meta}
        for name, value in (local | {"train_list": listed, "test_list": listed}).items():
            monkeypatch.setattr(kind, name, value)
        data = open_labelled(f"CIFAR-{variant}", download=True, classes=[2, 0], shots=3, batch_size=4)
    assert torch.equal(data.test.points, IMAGES[LABELS != 1]) and data.train.labels.tolist() == [0, 0, 0, 2, 2, 2]
    images, numbers = next(iter(data.test_dataloader()))
    assert torch.equal(images, IMAGES[:4]) and numbers.tolist() == [0] * 4


@pytest.mark.parametrize("opener", [open, gzip.open])
def test_idx_files(opener):
    for name, array in (("images-idx3", PIXELS[..., 0]), ("labels-idx1", LABELS.astype(np.uint8))):
        with opener(f"t10k-{name}-ubyte{'.gz' * (opener is gzip.open)}", "wb") as file:
            file.write(struct.pack(f">{array.ndim + 1}I", 0x800 + array.ndim, *array.shape) + array.tobytes())
    points, labels = open_labelled(".").train
    assert torch.equal(points, IMAGES[:, :1]) and np.array_equal(labels, LABELS)


def test_a_folder_and_arrays_give_the_same_set():
    names = np.array(["Ant", "bee", "COW"])[LABELS]
    for index, (pixels, name) in enumerate(zip(PIXELS, names, strict=True)):
        Path("set", name.lower()).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(f"set/{name.lower()}/{index:02}.PNG")
    Path("set/ant/._00.png").write_text("a resource fork")
    Path("set/notes.txt").touch()
    np.savez("bytes.npz", images=PIXELS, labels=names.astype("S")[:, None], index=np.arange(12))
    np.savez("floats.npz", Images=PIXELS.astype(float), Y=names)
    for name in ("set", "bytes.npz", "floats.npz"):
        points, labels = open_labelled(name).train
        assert torch.equal(points, IMAGES) and np.array_equal(labels, np.char.lower(names))
    Image.new("L", (50, 40)).save("set/ant/other.jpg")
    assert open_labelled("set", image_size=8).train.points.shape == (13, 3, 8, 8)


def test_tables_and_tensors_with_labels():
    points = torch.randn(12, 2)
    pd.DataFrame(points.double().numpy(), columns=["a", "b"]).assign(Class=LABELS).to_csv("a.csv", sep=";")
    torch.save((points, torch.tensor(LABELS).float()), "a.pt")
    for name in ("a.csv", "a.pt"):
        read = open_labelled(name).train
        assert torch.equal(read.points, points) and read.labels.tolist() == LABELS.tolist()


def test_shots_are_seeded_and_the_rest_is_the_test_set():
    first, again, other = (open_labelled("digits", shots=2, seed=seed) for seed in (0, 0, 1))
    assert np.bincount(first.train.labels).tolist() == [2] * 10 and len(first.test.labels) == 1797 - 20
    assert torch.equal(first.train.points, again.train.points) and not torch.equal(
        first.train.points, other.train.points
    )
    assert len(open_labelled("digits", max_samples=33).train.labels) == 33


def test_bad_choices_are_named():
    np.savez("bare.npz", images=PIXELS)
    np.savez("short.npz", images=PIXELS, labels=LABELS[1:])
    for name, selection, message in [
        ("digits", {"classes": [3, 11]}, r"no class \['11'\]"),
        ("digits", {"shots": 500}, "fewer than the 500"),
        ("bare.npz", {}, "no array named 'labels'"),
        ("short.npz", {}, "12 rows"),
        ("imagenet", {}, "does not exist.*cifar10"),
        ("mnist", {}, "no complete MNIST"),
    ]:
        with pytest.raises((ValueError, FileNotFoundError), match=message):
            open_labelled(name, **selection)
    with pytest.raises(ValueError, match="0 images of class 'x'"):
        ImageFlowDataModule(open_labelled("digits"), "x", 1)
