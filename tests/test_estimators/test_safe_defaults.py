"""With no arguments, only measurements move, rows stay who they are, and nothing leaks or is lost."""

import io
import json
import pickle
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import recipe

from sw_lightning import Harmonizer, Synthesizer, Translator, compare, load
from sw_lightning.files import read_points
from sw_lightning.tables import as_text, classes_of, write_rows
from sw_lightning.trained import apply, export

QUICK = {"steps": 2, "hidden": [8], "accelerator": "cpu", "progress": False}
UNMOVED = {
    "stage": lambda rng, n: rng.choice(["1", "2", "4"], n),
    "postcode": lambda rng, n: rng.choice(["00501", "10001", "99950"], n),
    "ref": lambda rng, n: [f"{number:06}" for number in rng.integers(10**5, size=n)],
    "seen": lambda rng, n: rng.integers(1_600_000_000, 1_700_000_000, n).astype(str),
    "day": lambda rng, n: [f"2024-03-{day:02}" for day in rng.integers(1, 29, n)],
    "note": lambda rng, n: rng.choice(["+", "-", "Zürich", "a, b", "+44 20 7946 0000", ""], n),
    "smoker": lambda rng, n: rng.choice(["TRUE", "FALSE"], n),
}


def measured(rng, count, shift=0.0):
    return pd.DataFrame(rng.normal(50 + shift, 5, (count, 3)), columns=["u", "v", "w"])


def two_sites(count=150, seed=0):
    rng = np.random.default_rng(seed)
    return pd.concat([measured(rng, count, 6 * k).assign(site=site) for k, site in enumerate("ab")], ignore_index=True)


@settings(max_examples=3, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.sampled_from(list(UNMOVED)), min_size=3, unique=True), st.sampled_from(",;\t"), st.integers(0, 99))
def test_rows_their_order_and_every_unmoved_cell_survive(names, separator, seed):
    rng = np.random.default_rng(seed)
    table = two_sites(60, seed).round(2).astype(str).assign(**{name: UNMOVED[name](rng, 120) for name in names})
    table.loc[::17, "w"] = "-9999"
    table = table.sample(frac=1, random_state=seed).sample(frac=1, axis=1, random_state=seed).reset_index(drop=True)
    for name, rows in {"all": table, "a": table[table.site == "a"], "b": table[table.site == "b"]}.items():
        rows.to_csv(f"{name}.csv", sep=separator, index=False, encoding="cp1252")
    Translator(columns=["u", "v", "w"], **QUICK).fit("a.csv", "b.csv").save("translate", overwrite=True)
    Harmonizer(batch="site", columns=["u", "v", "w"], progress=False).fit("all.csv").save("harmonize", overwrite=True)
    for run in ("translate", "harmonize"):
        apply(run, "all.csv", "out.csv", overwrite=True)
        out = pd.read_csv("out.csv", sep=separator, dtype=str, keep_default_na=False, encoding="cp1252")
        assert list(out) == list(table) and out[[*names, "site"]].equals(table[[*names, "site"]])
        assert (out.w == "-9999").equals(table.w == "-9999") and (out.u != table.u).mean() > 0.9
        assert out.u[table.site == "a"].astype(float).corr(table.u[table.site == "a"].astype(float)) > 0.8


def test_a_count_moves_if_it_is_named_or_among_counts_alone():
    rng = np.random.default_rng(0)
    a, b = (measured(rng, 200).assign(children=rng.binomial(5, rate, 200)) for rate in (0.2, 0.7))
    assert Translator(columns=["u", "v", "w"], **QUICK).fit(a, b).transform(a).children.equals(a.children)
    assert Translator(kinds={"children": "count"}, **QUICK).fit(a, b).transform(a).children.mean() > 3
    assert Translator(**QUICK).fit(a[["children"]], b[["children"]]).transform(a).children.mean() > 3


def test_float64_keeps_its_precision_and_an_offset_that_hides_the_detail_is_refused():
    table = two_sites().assign(balance=lambda rows: 1e5 * rows.u + 0.123456)
    moved = Harmonizer(batch="site", reference="a", progress=False).fit_transform(table)
    assert moved[:150].equals(table[:150]) and (moved.balance != moved.balance.astype("f4")).mean() > 0.9
    with pytest.raises(ValueError, match="column north varies by only"):
        compare(*[two_sites().assign(north=lambda rows: 4e9 + rows.v)] * 2)


@pytest.mark.parametrize(
    ("sides", "classes"),
    [
        ([["Co"] * 30 + ["CO"] * 10], ["CO", "Co"]),
        ([["lab"] * 50 + ["Lab"]], ["lab"]),
        ([["Male"] * 20, ["male"] * 20], ["Male"]),
        ([["2.5"] * 9 + ["2.50"] * 9 + ["3"] * 9 + ["3.0"] * 9], ["2.5", "2.50", "3"]),
    ],
)
def test_spellings_are_different_classes_only_if_each_is_common_in_one_table(sides, classes):
    assert classes_of(*sides) == classes


def test_only_text_that_could_run_is_escaped():
    assert all(
        as_text(cell) == f"'{cell}"
        for cell in ("=A1", "+cmd|' /C calc'!A0", "@SUM(1)", '+HYPERLINK ("x")', "-NOW ()", "-B2", " =1")
    )
    assert all(as_text(cell) == cell for cell in ("+", "-", "+1 (555) 010-0100", "@someone", "-ve (again)", "-3.5"))


def overlapping_groups(rng, counts, site):
    kinds = np.repeat(["small", "large"], counts)
    rows = measured(rng, len(kinds)) + 9 * (kinds == "large")[:, None]
    return rows.assign(size=kinds, coin=rng.choice(["heads", "tails"], len(kinds)), site=site, device=f"of {site}")


def test_a_category_is_kept_only_when_that_is_asked_for():
    rng = np.random.default_rng(0)
    a, b = overlapping_groups(rng, [810, 90], "a"), overlapping_groups(rng, [90, 810], "b")
    columns = ["u", "v", "w"]
    assert abs(Translator(columns=columns, keep=["size"], **QUICK).fit(a, b).transform(a).u.mean() - a.u.mean()) < 1.5
    assert Translator(columns=columns, **QUICK).fit(a, b).transform(a).u.mean() - a.u.mean() > 5
    table = pd.concat([a, b], ignore_index=True)
    assert Harmonizer(batch="site", columns=columns, progress=False).fit(table).schema_.covariates == {}
    moved = Harmonizer(batch="site", columns=columns, keep=["size"], progress=False).fit_transform(table)
    assert (moved.u - table.u).abs().mean() < 1.5


def test_groups_that_overlap_and_have_no_label_keep_their_shares():
    rng = np.random.default_rng(0)
    table = pd.concat([overlapping_groups(rng, [360, 40], "a"), overlapping_groups(rng, [40, 360], "b")])
    harmonizer = Harmonizer(batch="site", label="size", columns=["u", "v", "w"], progress=False)
    moved = harmonizer.fit_transform(table)
    assert np.ptp(moved.groupby("site").u.mean()) > 0.8 * np.ptp(table.groupby("site").u.mean())
    assert max(harmonizer.report_.changes.values()) < 1  # the groups lie 9 apart


@pytest.mark.parametrize("effect", [0, 3, 5])
def test_a_shift_within_the_common_group_is_removed_and_a_batchs_own_group_stays(effect):
    def error(seed):
        rng = np.random.default_rng(seed)
        own = np.repeat([[0, 0, 0], [22, 0, 0], [0, 0, 0], [0, 22, 0]], 120, axis=0)
        truth = measured(rng, 480) + own
        table = (truth + effect * (np.arange(480) >= 240)[:, None]).assign(site=np.repeat(["a", "b"], 240))
        moved = Harmonizer(batch="site", reference="a", progress=False).fit_transform(table)
        return (moved[list(truth)] - truth)[240:].abs().mean(axis=None)

    assert np.median([error(seed) for seed in range(3)]) < 1.5  # the groups' deviation is 5


def test_a_batch_moves_further_the_more_rows_it_has():
    def moved(count):
        odd = measured(np.random.default_rng(1), count, 40).assign(site="c")
        table = pd.concat([two_sites(), odd], ignore_index=True)
        return (odd.u.mean() - Harmonizer(batch="site", progress=False).fit_transform(table).u[300:].mean()) / 37

    assert abs(moved(1)) < 0.1 and 0.5 < moved(2) < 0.9 < moved(12)


def test_the_rare_values_of_a_nearly_constant_column_stay_near_the_targets_range():
    rng = np.random.default_rng(3)
    a, b = (measured(rng, 800).assign(loss=rng.gamma(3, 5, 800) * (rng.random(800) < rate)) for rate in (0.005, 0.4))
    assert Translator(**QUICK).fit(a, b).transform(a).loss.max() < 2 * b.loss.max()


def contents(path):
    if not zipfile.is_zipfile(path):
        return path.read_bytes()
    with zipfile.ZipFile(path) as archive:
        return b"".join(map(archive.read, archive.namelist()))


@pytest.mark.parametrize("kind", ["translate", "generate", "harmonize"])
def test_rows_are_found_only_in_files_that_are_marked_as_data(kind):
    table = two_sites().drop(columns="w")
    estimator = {
        "translate": lambda: Translator(ignore=["site"], **QUICK).fit(table[:150], table[150:]),
        "generate": lambda: Synthesizer(**QUICK).fit(table),
        "harmonize": lambda: Harmonizer(batch="site", reference="a", progress=False).fit(table),
    }[kind]()
    estimator.save("run")
    export(load("run"), "model.pt2")
    Path("model.pickle").write_bytes(pickle.dumps(estimator))
    rows = [row.tobytes() for dtype in ("<f4", "<f8") for row in table[["u", "v"]].to_numpy(dtype).copy("C")]
    files = {path.as_posix(): contents(path) for path in Path().rglob("*") if path.is_file()}
    holding = {name for name, content in files.items() if any(row in content for row in rows)}
    assert holding == {"run/report.npz"} and "report.npz" in json.loads(files["run/run.json"])["data"]
    assert str(Path(sys.modules["sw_lightning"].__file__).parent).encode() not in files["model.pt2"]


def test_a_generator_emits_no_identifier_and_no_class_of_a_handful():
    rng = np.random.default_rng(0)
    people = measured(rng, 40).assign(who=[f"p{k}" for k in range(40)], ward=["rare"] * 2 + ["east", "west"] * 19)
    synthesizer = Synthesizer(**QUICK).fit(people.loc[people.index.repeat(20)].assign(pulse=rng.normal(size=800)))
    made = synthesizer.sample(500)
    assert "who" not in made and set(made.ward) == {"east", "west"} and b"rare" not in pickle.dumps(synthesizer)


def test_a_failed_save_keeps_the_earlier_run_and_an_unfinished_or_damaged_one_is_refused(monkeypatch):
    harmonizer = Harmonizer(batch="site", progress=False).fit(two_sites())
    harmonizer.save("run")
    before = {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}
    with monkeypatch.context() as patch, pytest.raises(OSError, match="no room"):
        patch.setattr(np, "savez", lambda *_, **__: (_ for _ in ()).throw(OSError("no room")))
        harmonizer.save("run", overwrite=True)
    assert before == {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}
    whole = before[checkpoint := Path("run/checkpoints/last.ckpt")]
    start = whole.index(harmonizer.module_.centre.numpy().tobytes()[:16])
    checkpoint.write_bytes(whole[:start] + bytes(16) + whole[start + 16 :])
    with pytest.raises(ValueError, match="damaged"):
        load("run")
    Path("run/summary.json").unlink()
    with pytest.raises(ValueError, match=r"did not finish.*--resume"):
        load("run")


def test_overwriting_removes_a_runs_own_logs_and_no_others():
    np.save("rows.npy", np.random.default_rng(0).normal(size=(40, 2)))
    Path("out/tensorboard").mkdir(parents=True)
    (foreign := Path("out/tensorboard/events.out.tfevents.1.mine")).write_text("mine")
    logs = []
    for _ in range(2):
        recipe("generate", "--target", "rows.npy", "--preset", "small", "--steps", 2, "--overwrite")
        logs.append(set(foreign.parent.glob("events*")))
    assert logs[0] & logs[1] == {foreign} and len(logs[0]) > 1


def test_two_writers_of_one_file_do_not_mix_their_rows():
    def chunks():
        yield np.ones((3000, 2), "f4")
        write_rows("rows.npy", [np.zeros((9000, 2), "f4")])
        yield np.ones((3000, 2), "f4")

    write_rows("rows.npy", chunks())
    assert np.array_equal(np.load("rows.npy"), np.ones((6000, 2)))


def test_a_workbook_and_a_folder_of_parts_read_as_the_table_does():
    openpyxl = pytest.importorskip("openpyxl")
    table = two_sites().round(3).assign(zip="02134")
    table.to_excel("rows.xlsx", index=False, startrow=2)
    Path("parts").mkdir()
    for part in range(2):
        table[150 * part : 150 * (part + 1)].to_parquet(f"parts/part-{part}.parquet", index=False)
    for name in ("rows.xlsx", "parts"):
        torch.testing.assert_close(
            read_points(name, ignore=["zip"]), torch.tensor(table[["u", "v", "w"]].values).float()
        )
    harmonizer = Harmonizer(batch="site", ignore=["zip"], progress=False).fit("rows.xlsx")
    harmonizer.save("run")
    table.assign(note="=1+1").to_csv("rows.csv", index=False)
    apply("run", "rows.csv", "out.xlsx")
    cells = openpyxl.load_workbook(io.BytesIO(Path("out.xlsx").read_bytes())).active[2]
    assert cells[0].value == pytest.approx(harmonizer.transform(table).u[0])
    assert [(cell.value, cell.data_type) for cell in cells[-2:]] == [("02134", "s"), ("=1+1", "s")]


def test_apply_gives_the_modules_rows_without_importing_lightning():
    source, target = np.random.default_rng(0).normal(size=(2, 600, 2)).astype("f4")
    translator = Translator(**QUICK | {"steps": 100, "hidden": [64, 64]}).fit(
        source, target / np.hypot(*target.T)[:, None]
    )
    translator.save("run")
    np.save("rows.npy", source)
    program = (
        "import sys; from sw_lightning.recipes.apply_run import main\n"
        "main('run --input rows.npy --output out.npy --accelerator cpu'.split())\n"
        "assert not {'lightning', 'sklearn', 'scipy.stats'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
    np.testing.assert_allclose(np.load("out.npy"), translator.transform(source), atol=1e-5)
