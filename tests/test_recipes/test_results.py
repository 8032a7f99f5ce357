"""Each recipe, from its inputs to the files that it writes."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from support import pot_w2, recipe, refusal
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from sw_lightning import ResidualTranslator, SWGenerator
from sw_lightning.datamodules import CloudsDataModule, ToyFlowDataModule, _ffhq, open_labelled, three_rings
from sw_lightning.recipes import lr_sweep


def gap_closed(summary):
    return (summary["sw2_start"] - summary["sw2"]) / (summary["sw2_start"] - summary["sw2_floor"])


def test_the_demo_says_what_it_is(capsys, messages, monkeypatch):
    latents, labels = _ffhq.demo_latents(clustered=True)
    few = latents[:2000, :12], {name: own[:2000] for name, own in labels.items()}
    monkeypatch.setattr(_ffhq, "demo_latents", lambda clustered: few)
    summary = recipe("translate", "--steps", 10, "--hidden", 16)
    assert summary["demo_data"] and "not FFHQ" in summary["data"] and "not FFHQ" in capsys.readouterr().out
    assert {"settings", "effective_dim", "lr", "w2", "w2_start", "w2_floor", "sw2_floor"} < set(summary)
    tags = EventAccumulator("out/tensorboard").Reload().Tags()
    assert {
        "loss",
        "w2",
        "w2_start",
        "sw2_floor",
        "bures",
        "essf/k",
        "essf/effective_lr",
        "c2st",
        "c2st_gaussian_map",
        "worst_column",
        "displacement",
    } < set(tags["scalars"])
    assert {"samples/clouds", "essf/spectrum"} == set(tags["images"])


def test_faces_close_nine_tenths_of_the_gap(real_data):
    Path("faces").mkdir()
    for name in ("age.npy", "gender.npy"):
        shutil.copyfile(real_data / "face_latents" / name, Path("faces", name))
    latents = np.load(real_data / "face_latents/latents.npy").astype(np.float32)
    np.save("faces/latents.npy", latents @ np.linalg.eigh(np.cov(latents.T))[1][:, -16:].astype(np.float32))
    summary = recipe("translate", "--data", "faces", "--task", "a2c", "--steps", 30)
    assert gap_closed(summary) > 0.9 and summary["c2st"] < summary["baselines"]["mean_shift"]["c2st"] - 0.05


def test_images_to_latents_to_translated_and_generated_images():
    assert recipe("encode", "--dim", 20, out="codes")["variance_kept"] > 0.85
    files = ("codes/classes/0.npy", "codes/classes/1.npy")
    flags = ("--steps", 200, "--hidden", 64, "--batch-size", 64, "--eval-every", 200)
    summary = recipe("translate", "--source", files[0], "--target", files[1], "--decoder", "codes/decoder.npz", *flags)
    data, translated = CloudsDataModule(*files), np.load("out/translated.npy")
    data.setup()
    assert summary["w2"] == pytest.approx(pot_w2(translated, data.target.held_out)) and gap_closed(summary) > 0.8
    saved = ResidualTranslator.load_from_checkpoint("out/checkpoints/last.ckpt", "cpu")
    assert np.array_equal(saved.predict(data.source.held_out), translated)
    assert np.asarray(Image.open("out/images.png")).std() > 30

    made = recipe("generate", "--data", "codes", "--samples", 7, *flags, out="made")
    assert made["sw2"] < 2 * made["sw2_floor"] and 0.5 < made["baselines"]["gaussian_mixture"]["c2st"] < 0.9
    saved = SWGenerator.load_from_checkpoint("made/checkpoints/last.ckpt", "cpu")
    assert np.array_equal(saved.sample(7, torch.Generator().manual_seed(0)), np.load("made/samples.npy"))
    assert Path("made/images.png").exists()


def test_an_own_decoder_and_an_own_slicer_by_name(monkeypatch):
    from sw_lightning.slicers import _registry

    monkeypatch.setattr(_registry, "_registered", dict(_registry._registered))
    Path("my_parts.py").write_text(
        "import torch, sw_lightning\n"
        "def decode(latents): return torch.zeros(len(latents), 3, 300, 300)\n"
        "class FirstAxis(sw_lightning.Slicer):\n"
        "    def directions(self, clouds, num_slices): return torch.eye(1, clouds.dim)\n"
    )
    np.save("a.npy", np.random.default_rng(0).normal(size=(100, 2)))
    recipe("generate", "--target", "a.npy", "--steps", 2, "--decoder", "my_parts:decode", "--decoder-range", -1, 1)
    assert Image.open("out/images.png").getpixel((5, 5)) == (128, 128, 128)
    recipe("flow", "--slicer", "my_parts:FirstAxis", "--steps", 5, out="flow")
    moved = np.load("flow/particles.npy") - ToyFlowDataModule().source.numpy()
    assert moved[:, 0].any() and not moved[:, 1].any()


def test_a_given_rate_is_a_base_rate_unless_essf_is_off():
    flags = ("--dim", 20, "--slicer", "SW", "--steps", 3)
    based = recipe("flow", *flags, "--lr", 2, out="a")
    recipe("flow", *flags, "--lr", 2 * 20 / based["effective_dim"], "--no-essf", out="b")
    np.testing.assert_allclose(np.load("a/particles.npy"), np.load("b/particles.npy"), atol=1e-5)


def test_the_flow_slices_inside_a_small_span():
    summary = recipe("flow", "--shape", "8-gaussians", "--dim", 50)
    assert summary["slicer"] == "subspace" and summary["converged"]
    assert pot_w2(np.load("out/particles.npy"), ToyFlowDataModule("8-gaussians", 50).target) < 1e-4
    with Image.open("out/flow.gif") as animation:
        assert animation.n_frames > 10
    assert np.loadtxt("out/curve.csv", delimiter=",", skiprows=1)[[0, -1], 1].tolist() == [
        summary["w2_start"],
        summary["w2"],
    ]


def test_digits_flow_into_digits():
    assert recipe("flow", "--images", "digits", "--source-class", 0, "--target-class", 1, "--points", 15)["w2"] < 1e-3


def test_colour_transfer_takes_the_targets_colours_and_keeps_alpha():
    rng = np.random.default_rng(0)
    source, target = (
        rng.integers(60, 120, (60, 80, 4), np.uint8),
        rng.integers((150, 0, 50), (250, 60, 90), (30, 30, 3), np.uint8),
    )
    Image.fromarray(source).save("a b.png")
    Image.fromarray(target).save("é.png")
    recipe("color", "--source", "a b.png", "--target", "é.png", "--colors", 200)
    result = np.asarray(Image.open("out/result.png"))
    assert np.array_equal(result[..., 3], source[..., 3])
    assert result[..., :3].mean((0, 1)) == pytest.approx(target.mean((0, 1)), abs=3)
    unchanged = recipe("color", "--resume", "--strength", 0)
    assert unchanged["w2"] == pytest.approx(unchanged["w2_start"]) and unchanged["flow_w2"] < 0.1 * unchanged["w2"]
    assert np.array_equal(Image.open("out/result.png"), source)


def test_distances_keep_names_as_text():
    points, labels = open_labelled("digits").train
    names = ["=1+1.npz", "$x^$.npz", "same.npz"]
    for name, rows in zip(names, (points[:300], 1 - points[:300], points[:300]), strict=True):
        np.savez(name, images=rows, labels=labels[:300])
    summary = recipe("distance", *names, "--method", "SWBG", "--projection", "conv")
    assert summary["distances"][0][2] == 0 < 10 * summary["errors"][0][1] < summary["distances"][1][0]
    with Path("out/distances.csv").open() as file:
        assert next(csv.reader(file)) == ["", "'=1+1.npz", *names[1:]]
    assert summary["p_values"][0][1] == 0.01 and summary["p_values"][0][2] == 1 and Path("out/excess.png").exists()
    assert summary["excess"][0][1] == pytest.approx(summary["distances"][0][1] - summary["floors"][0][1], rel=1e-4)
    assert recipe("distance", "--permutations", 0, out="default")["sets"][0] == "digits"


def test_the_ring_flow_is_labelled_one_to_one():
    summary = recipe("dataset-flow", "--steps", 300, "--networks", 0)
    flowed, target = np.load("out/flowed.npz"), three_rings()[1]
    assert summary["wow"] < 1e-3
    assert all(
        pot_w2(flowed["points"][flowed["labels"] == c], target.points[target.labels == c]) < 1e-3 for c in range(3)
    )


def test_flowed_images_teach_a_classifier():
    points, labels = open_labelled("digits").train
    np.savez("mirrored.npz", images=points.flip(3), labels=np.array(list("abcdefghij"))[labels])
    flags = ("--per-class", 20, "--shots", 2, "--steps", 100, "--networks", 1)
    accuracy = recipe("dataset-flow", "--source", "digits", "--target", "mirrored.npz", *flags)["accuracy"]
    assert accuracy["with_flowed"][0] > 0.55 and len(accuracy["shots_only_equal_updates"]) == 1
    assert open_labelled("out/flowed.npz").classes == list("abcdefghij")


@pytest.mark.parametrize(("flags", "directions"), [(["--shots", 5], 2), ([], 8), (["--shots", 5, "--slicer", "sw"], 8)])
def test_a_flow_to_a_few_shots_moves_only_where_their_classes_differ(flags, directions):
    labels, (source, target) = np.arange(60) % 3, np.random.default_rng(0).normal(size=(2, 60, 8))
    np.savez("source.npz", points=source, labels=labels)
    np.savez("target.npz", points=target + 3 * np.eye(8)[labels], labels=labels)
    recipe("dataset-flow", "--source", "source.npz", "--target", "target.npz", "--steps", 10, "--networks", 0, *flags)
    assert np.linalg.matrix_rank(np.load("out/flowed.npz")["points"] - source, tol=1e-3) == directions


def test_each_row_of_the_flow_picture_shows_one_class():
    labels = np.repeat(np.arange(10), np.arange(10, 30, 2))
    np.savez(
        "greys.npz", images=np.broadcast_to(25 * labels.astype(np.uint8)[:, None, None], (190, 8, 8)), labels=labels
    )
    recipe("dataset-flow", "--source", "greys.npz", "--target", "greys.npz", "--steps", 1, "--networks", 0)
    with Image.open("out/flow.gif") as animation:
        tiles = np.asarray(animation.convert("L"))[50::65, 32::65]  # the centres, below the caption
    assert tiles.shape == (10, 10) and (tiles == tiles[:, :1]).all() and len(np.unique(tiles)) == 10


def test_a_sweep_records_divergence_and_resumes_without_redoing_cells(monkeypatch):
    run_cell, ran = lr_sweep._run_cell, []

    def interrupted_once(options, *rest):
        ran.append((options.slicer, options.lr))
        if len(ran) == 3:
            raise KeyboardInterrupt
        return run_cell(options, *rest)

    monkeypatch.setattr(lr_sweep, "_run_cell", interrupted_once)
    with pytest.raises(SystemExit):
        recipe("sweep", "--slicers", "sw", "QMC", "--rates", 10, 1e5, "--steps", 60)
    summary = recipe("sweep", "--resume")
    assert len(ran) == 7 and ran[2] == ran[3] and (summary["cells"], summary["diverged"]) == (6, 2)
    assert [(row["slicer"], row["rate"]) for row in summary["best"]] == [
        (s, r) for s in ("sw", "qmc") for r in ("10.0", "auto")
    ]
    assert summary["best"][1]["w2"] < summary["best"][0]["w2"] and Path("out/basins.png").exists()


def test_a_sweep_records_a_network_that_overflows_at_its_last_update():
    np.save("a.npy", np.random.default_rng(0).normal(size=(200, 3)))
    flags = ("--task", "generate", "--target", "a.npy", "--steps", 2, "--no-essf")
    summary = recipe("sweep", *flags, "--rates", 1e7)
    assert (summary["cells"], summary["diverged"]) == (2, 1)


def test_a_sweep_of_a_network():
    np.save("a.npy", np.random.default_rng(0).normal(size=(200, 3)))
    flags = ("--task", "generate", "--target", "a.npy", "--hidden", 16, "--steps", 60, "--seeds", 0, 1)
    slow, auto = recipe("sweep", *flags, "--rates", 1e-6)["best"]
    assert auto["sw2"] < 0.6 * slow["sw2"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["translate", "--data", "nowhere"], "nowhere does not exist"),
        (["translate", "--source", "page.npy", "--target", "a.npy"], "page.npy: it is a web page"),
        (["translate", "--source", "a.npy"], "target is missing"),
        (["translate", "--task", "x2y"], "unknown task 'x2y'"),
        (["generate", "--target", "a.npy", "--slicer", "best"], "unknown slicer 'best'"),
        (["generate", "--target", "a.npy", "--lr", "fast"], "'auto' or a number"),
        (["generate", "--target", "a.npy", "--decoder", "absent:decode"], "cannot import absent:decode"),
        (["generate", "--target", "a.npy", "--devices", 4, "--batch-size", 6], "at least 8"),
        (["flow", "--config", "empty.yaml"], "setting shape is empty"),
        (["flow", "--steps", 0], "--steps"),
        (["generate", "--target", "a.npy", "--batch-size", 10**11], "GiB of memory"),
        (["generate", "--target", "a.npy", "--hidden", 10**6, 10**6], "GiB of memory"),
        (["generate", "--target", "a.npy", "--preset", "optimal"], "is for translators"),
        (["generate", "--target", "a.npy", "--logger", "pager"], "unknown logger"),
        (["compare", "a.npy"], "takes two sets"),
        (["flow", "--source", "a.npy", "--target", "a.npy", "--source-weights", "a.npy"], "one weight per point"),
        (["color", "--source", "a.npy", "--target", "a.npy"], "not a picture"),
        (["color", "--strength", 2], "from 0 to 1"),
        (["distance", "digits"], "at least two"),
        (["distance", "big.npz", "big.npz", "--method", "otdd"], "past the limit"),
        (["dataset-flow", "--source", "big.npz", "--target", "big.npz", "--method", "otdd"], "past the limit"),
        (["dataset-flow", "--source", "digits", "--target", "big.npz"], "same number of features"),
        (["dataset-flow", "--projection", "conv"], "needs images"),
        (["sweep", "--slicers", "sw", "typo"], "unknown slicer 'typo'"),
        (["encode", "--data", "big.npz"], "grey or RGB images"),
    ],
)
def test_bad_input_gets_one_line_and_writes_nothing(arguments, message, capsys):
    np.save("a.npy", np.random.default_rng(0).normal(size=(30, 3)))
    np.savez("big.npz", points=np.zeros((100_000, 2)), labels=np.arange(100_000) % 2)
    Path("empty.yaml").write_text("dim: 3\nshape:\n")
    Path("page.npy").write_text("<html></html>")
    assert message in refusal(capsys, *arguments)
    assert not Path("out").exists()


@pytest.mark.parametrize(("rows", "columns"), [(400, 3), (40, 3), (36, 60)])
def test_awkward_tables_come_back_in_their_own_units(rows, columns, capsys):
    rng = np.random.default_rng(0)
    for name, shift in (("a", 0), ("b", 3)):
        table = pd.DataFrame(rng.normal(shift, 1, (rows, columns)) * np.logspace(-3, 3, columns)).add_prefix("c")
        table = table.assign(time=1.7e9 + 1e6 * (shift + rng.normal(size=rows)).round(3), same=5.5, fixed=shift + 0.5)
        table[table.columns[:: 1 if name == "a" else -1]].to_csv(f"{name}.csv", index=False)
    summary = recipe(
        "translate",
        "--source",
        "a.csv",
        "--target",
        "b.csv",
        "--steps",
        60,
        "--hidden",
        16,
        "--batch-size",
        64,
        "--columns",
        "*",
    )
    moved, target = np.load("out/translated.npy"), pd.read_csv("b.csv")[summary["columns"]].to_numpy()
    assert (moved[:, -2:] == [5.5, 3.5]).all() and np.median(
        abs(moved.mean(0) - target.mean(0))[:-2] / target.std(0)[:-2]
    ) < 0.6
    assert (summary["c2st"] is None) == (rows < 200) == ("not measurable" in capsys.readouterr().out)


def test_a_run_that_is_worse_than_a_baseline_says_so(capsys):
    rng = np.random.default_rng(0)
    np.save("a.npy", rng.normal(size=(700, 4)))
    np.save("b.npy", rng.normal(4, 3, size=(700, 4)))
    flags = ("--preset", "small", "--steps", 2, "--optimizer", "adam", "--logger", "csv")
    summary = recipe("translate", "--source", "a.npy", "--target", "b.npy", *flags)
    assert "c2st" in summary["worse_than"]["gaussian_map"] and "worse than the Gaussian map" in capsys.readouterr().out
    held = np.load("out/held_out.npz")["source"]
    moved = np.linalg.norm(np.load("out/translated.npy") - np.load("a.npy")[held], axis=1).mean()
    assert summary["displacement"] == pytest.approx(moved, rel=1e-3) and summary["lr"] == 1e-3
    recipe("translate", "--resume", "--steps", 4)
    assert set(pd.read_csv("out/csv/metrics.csv")["step"]) >= {0, 2, 4}


def test_a_model_that_is_its_start_ties_with_the_gaussian_map():
    rng = np.random.default_rng(0)
    np.save("a.npy", rng.normal(size=(1500, 80)))
    np.save("b.npy", rng.normal(1, 2, size=(1500, 80)))
    flags = ("--preset", "standard", "--steps", 1, "--hidden", 16)
    summary = recipe("translate", "--source", "a.npy", "--target", "b.npy", *flags)
    baseline = summary["baselines"]["gaussian_map"]
    assert summary["kept_step"] == 0 and summary["w2"] == pytest.approx(baseline["w2"], rel=1e-3)
    assert summary["c2st"] == pytest.approx(baseline["c2st"], abs=0.04)


def test_compare_names_the_column_that_differs(capsys):
    rng = np.random.default_rng(0)
    for name, shift in (("a", 0), ("b", 1e-4)):
        table = pd.DataFrame({"income": rng.normal(0, 1e5, 200), "=dose": rng.normal(shift, 1e-4, 200)})
        table[table.columns[:: 1 if name == "a" else -1]].to_csv(f"{name}.csv", index=False)
    summary = recipe("compare", "a.csv", "b.csv")
    assert summary["p_value"] < 0.01 and summary["differing_columns"] == ["=dose"] and summary["excess"] > 0
    assert "'=dose" in Path("out/columns.csv").read_text() and "The sets differ" in capsys.readouterr().out
    assert recipe("compare", out="digits")["accuracy"] > 0.9 and Path("digits/ends.png").exists()


def test_a_flow_to_shots_from_before_the_labelled_slicers_resumes_with_uniform_slices():
    flags = ("--source", "digits", "--target", "digits", "--per-class", 5, "--shots", 2, "--networks", 0)
    recipe("dataset-flow", *flags, "--slicer", "sw", "--steps", 2)
    config = Path("out/config.yaml")
    config.write_text(config.read_text().replace("config format 5", "config format 4").replace("slicer: sw\n", ""))
    recipe("dataset-flow", "--resume", "--steps", 4)
    assert "slicer: sw\n" in config.read_text()
