"""Loading, applying and exporting finished runs."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from scipy.interpolate import RegularGridInterpolator
from support import ROOT, command, recipe, refusal

from sw_lightning import load
from sw_lightning.datamodules import open_labelled

NAMES, SCALES = ["height", "dose", "time"], np.array([10, 1e-3, 1e5])
QUICK = ("--steps", 30, "--batch-size", 64, "--hidden", 8, 8, "--logger", "none")


def table(count, shift=0.0, seed=0):
    values = np.random.default_rng(seed).gamma(2, size=(count, 3)) + shift
    return pd.DataFrame(values * SCALES + [0, 0, 1e8], columns=NAMES)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    table(200).to_csv(folder / "a.csv", index=False)
    (table(200, 2, 1) ** 1.01).to_csv(folder / "b.csv", index=False)
    clouds = ("--source", folder / "a.csv", "--target", folder / "b.csv")
    for preset in ("standard", "optimal", "small"):
        recipe("translate", *clouds, *QUICK, "--preset", preset, out=folder / preset)
    recipe("generate", *clouds[2:], *QUICK, "--samples", 5, out=folder / "generator")
    return folder


def test_load_gives_the_model_that_wrote_the_outputs(runs):
    rows = pd.read_csv(runs / "a.csv", float_precision="round_trip").to_numpy()[
        np.load(runs / "standard/held_out.npz")["source"]
    ]
    assert np.array_equal(load(runs / "standard").predict(rows), np.load(runs / "standard/translated.npy"))
    command("apply", runs / "generator", "--count", 5, "--output", "made.csv")
    made = pd.read_csv("made.csv", dtype="float32")
    assert list(made) == NAMES and np.array_equal(made, np.load(runs / "generator/samples.npy"))


@pytest.mark.parametrize("suffix", ["csv", "tsv.gz", "parquet"])
def test_a_table_keeps_its_order_and_its_other_columns(runs, suffix, monkeypatch):
    monkeypatch.setattr("sw_lightning.files._tables._CHUNK_CELLS", 6)
    monkeypatch.setattr("sw_lightning.files._arrays.MAX_ARRAY_BYTES", 10)
    new = table(50, seed=5).assign(note=["=1+1", 'a,"b"'] * 25, code="007", debt=-3)[
        ["code", "time", "note", "dose", "debt", "height"]
    ]
    text = {"sep": "\t" if "tsv" in suffix else ","}
    new.to_parquet(f"in.{suffix}") if suffix == "parquet" else new.to_csv(f"in.{suffix}", index=False, **text)
    command("apply", runs / "standard", "--input", f"in.{suffix}", "--output", f"out.{suffix}", "--strength", 0.25)
    result = (
        pd.read_parquet("out.parquet")
        if suffix == "parquet"
        else pd.read_csv(f"out.{suffix}", dtype={"code": str}, **text)
    )
    expected = 0.75 * new[NAMES] + 0.25 * load(runs / "standard").predict(new[NAMES].to_numpy()).numpy()
    assert list(result) == list(new) and result[["code", "debt"]].equals(new[["code", "debt"]])
    assert result.note[:2].tolist() == ["=1+1" if suffix == "parquet" else "'=1+1", 'a,"b"']
    np.testing.assert_allclose(result[NAMES], expected, rtol=1e-5)


def test_arrays_are_streamed_and_a_failure_leaves_no_output(runs, monkeypatch, capsys):
    monkeypatch.setattr("sw_lightning.tables._streaming._CHUNK_VALUES", 30)
    monkeypatch.setattr("sw_lightning.files._arrays.MAX_ARRAY_BYTES", 10)
    rows = table(95).to_numpy(copy=True)
    np.save("in.npy", rows)
    command("apply", runs / "standard", "--input", "in.npy", "--output", "out.npy")
    np.testing.assert_allclose(np.load("out.npy"), load(runs / "standard").predict(rows), rtol=1e-5)
    rows[90] = np.nan
    np.save("bad.npy", rows)
    table(9).drop(columns="dose").to_csv("short.csv")
    for arguments, message in [
        (["--input", "in.npy", "--output", "out.npy"], "--overwrite"),
        (["--input", "in.npy", "--output", "in.npy", "--overwrite"], "overlaps"),
        (["--input", "bad.npy", "--output", "new.npy"], "row 90"),
        (["--input", "short.csv", "--output", "new.csv"], "lacks the model's columns dose"),
        (["--count", 3, "--output", "new.npy"], "give --input"),
    ]:
        assert message in refusal(capsys, "apply", runs / "standard", *arguments)
    assert sorted(path.name for path in Path().iterdir()) == ["bad.npy", "in.npy", "out.npy", "short.csv"]


def test_exports_match_without_this_package(runs):
    onnxruntime = pytest.importorskip("onnxruntime")
    folders = {name: runs / name for name in ("standard", "optimal", "small", "generator")}
    expected = {}
    for name, folder in folders.items():
        inputs = torch.randn(300, 4) if name == "generator" else torch.tensor(table(300).to_numpy()).float()
        with torch.no_grad():
            expected[name] = inputs, (outputs := load(folder)(inputs))
        for suffix in ("pt2", "onnx"):
            command("export", folder, "--output", f"{name}.{suffix}")
        session = onnxruntime.InferenceSession(f"{name}.onnx")
        for count in (1, 300):
            (got,) = session.run(None, {session.get_inputs()[0].name: inputs[:count].numpy()})
            assert (
                abs(torch.tensor(got) - outputs[:count]) <= 1e-4 * outputs.std(0) + 2e-7 * outputs[:count].abs()
            ).all()
    torch.save(expected, "expected.pt")
    script = (
        "import sys, torch; sys.modules['sw_lightning'] = sys.modules['lightning'] = None\n"
        "for name, (inputs, outputs) in torch.load('expected.pt').items():\n"
        "    model = torch.export.load(name + '.pt2').module()\n"
        "    assert torch.equal(model(inputs), outputs) and torch.allclose(model(inputs[:1]), outputs[:1], rtol=1e-4)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_look_recolours_a_folder_and_its_lookup_table_agrees():
    rng = np.random.default_rng(0)
    source = rng.integers(40, 200, (40, 40, 3), np.uint8)
    Path("album/trip").mkdir(parents=True)
    Image.fromarray(source).save("album/trip/a.png")
    Image.fromarray(source[:9]).save("album/b.jpg")
    Image.fromarray(rng.integers((150, 0, 50), (250, 60, 90), (30, 30, 3), np.uint8)).save("warm.png")
    recipe(
        "color",
        "--source",
        "album/trip/a.png",
        "--target",
        "warm.png",
        "--colors",
        60,
        "--steps",
        100,
        "--strength",
        0.7,
    )
    command("apply", "out", "--input", "album", "--output", "warm")
    result = np.asarray(Image.open("out/result.png"))
    assert np.array_equal(Image.open("warm/trip/a.png"), result) and Image.open("warm/b.png").size == (40, 9)
    command("export", "out", "--output", "look.cube")
    cube = np.loadtxt("look.cube", skiprows=1).reshape(33, 33, 33, 3)
    assert (
        abs(255 * RegularGridInterpolator([np.linspace(0, 255, 33)] * 3, cube)(source[..., ::-1]) - result).mean() < 1
    )
    command("apply", "out", "--input", "album/trip/a.png", "--output", "kept.png", "--keep-luminance")
    change = np.asarray(Image.open("kept.png")) - source.astype(float)
    assert abs(change @ [0.2126, 0.7152, 0.0722]).max() < 1.5 and abs(change).mean() > 10


def test_from_two_folders_of_pictures_to_translated_pictures():
    images, labels = open_labelled("digits").train
    for digit in (0, 1):
        Path(str(digit)).mkdir()
        for index, image in enumerate(images[labels == digit]):
            Image.fromarray((255 * image[0]).byte().numpy()).save(f"{digit}/{index}.png")
    recipe("translate", "--source", "0", "--target", "1", "--dim", 20, *QUICK)
    command("apply", "out", "--input", "0", "--output", "ones")
    made = torch.tensor(np.array([Image.open(path) for path in Path("ones").iterdir()])) / 255
    assert len(made) == (labels == 0).sum() and (made.mean(0) - images[labels == 1].mean(0)).abs().mean() < 0.04
    recipe("generate", "--data", "1", "--dim", 10, *QUICK, out="maker")
    command("apply", "maker", "--count", 3, "--output", "new")
    assert [Image.open(path).size for path in Path("new").iterdir()] == [(8, 8)] * 3


def test_a_released_run_is_applied():
    fixtures = ROOT / "tests/fixtures/format-1"
    np.save("eye.npy", np.eye(2))
    command("apply", fixtures / "translate", "--input", "eye.npy", "--output", "out.npy")
    np.testing.assert_allclose(
        np.load("out.npy"), np.load(fixtures / "expected.npz")["translate"], rtol=1e-5, atol=1e-6
    )
