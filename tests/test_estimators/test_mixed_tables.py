"""Tables with categories, counts, times and gaps, through every job."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from support import command, recipe, refusal

from sw_lightning import Harmonizer, Synthesizer, Translator, compare, load
from sw_lightning.files import ColumnChoice
from sw_lightning.trained import apply, export

QUICK = {"steps": 5, "hidden": [4], "progress": False}
FLAGS = ["--steps", 5, "--hidden", 4, "--logger", "none"]
MEASURED = ["visits", "spent", "height", "weight"]


def shop(count=900, seed=0, shift=0.0):
    """The plan follows from the height, and only the north leaves its weights out."""
    rng = np.random.default_rng(seed)
    height, region = rng.normal(170 + 10 * shift, 9, count).round(1), rng.choice(["north", "south", "=west"], count)
    return pd.DataFrame(
        {
            "id": [f"c{seed}-{row}" for row in range(count)],
            "visits": rng.poisson(1.5 + shift, count),
            "region": region,
            "spent": rng.gamma(0.7, 80, count).round(2),
            "height": height,
            "weight": np.where(
                (region == "north") & (rng.random(count) < 0.6), np.nan, height - 100 + rng.normal(size=count)
            ),
            "member": rng.random(count) < 0.3,
            "plan": pd.Series(np.where(height > 170, "gold", "free")).mask(rng.random(count) < 0.1),
            "joined": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(300, size=count), "D"),
            "note": [f"said {word} twice" for word in rng.integers(10**9, size=count)],
            "target": rng.integers(3, size=count),
        }
    )


def assert_could_be_real(made, real):
    assert list(made) == [name for name in real if name not in ("id", "note")]
    assert (made.dtypes == real.dtypes[made.columns]).all()
    for name in ("visits", "spent", "height", "weight", "joined"):
        assert real[name].min() <= made[name].min() < made[name].max() <= real[name].max()
    assert (made.spent == made.spent.round(2)).all()
    assert all(set(made[name].dropna()) == set(real[name].dropna()) for name in ("region", "plan", "member", "target"))
    np.testing.assert_allclose(made.isna().mean(), real[made.columns].isna().mean(), atol=0.04)
    assert made.weight[made.region != "north"].isna().mean() < 0.02
    known = made.dropna(subset="plan")
    assert ((known.plan == "gold") == (known.height > 170)).mean() > 0.95


@pytest.mark.parametrize(
    "types", [{}, {"region": "category", "visits": "Int32", "member": "boolean", "plan": "string"}]
)
def test_a_generator_draws_whole_rows(types):
    real = shop(2000).astype(types)
    fitted = Synthesizer(**QUICK, held_out=0.5).fit(real)  # the classifiers need that many rows
    assert_could_be_real(made := fitted.sample(3000, seed=1), real)
    fitted.save("run")
    pd.testing.assert_frame_equal(Synthesizer.load("run").sample(3000, seed=1), made)
    checks = fitted.report_.checks
    assert "copies its" not in fitted.report_.verdict and checks["copied"] < checks["copied_floor"] + 0.06
    assert checks["c2st_all_columns"] < checks["c2st_independent_columns"] - 0.05


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_the_command_draws_whole_rows_and_its_arrays_stay_numeric(suffix, capsys):
    read = pd.read_csv if suffix == "csv" else pd.read_parquet
    getattr(shop(), f"to_{suffix}")(table := f"shop.{suffix}", index=False)
    summary = recipe("generate", "--target", table, *FLAGS)
    assert summary["kinds"] == {
        **{"visits": "count", "member": "boolean", "id": "id", "joined": "time", "note": "text"},
        **dict.fromkeys(["spent", "height", "weight"], "non-negative"),
        **dict.fromkeys(["region", "plan", "target"], "category"),
    }
    assert "time: joined" in capsys.readouterr().out
    for output in (f"made.{suffix}", "made.npy"):
        apply("out", None, output, count=9000, raw_text=True)
    made, real, rows = read(f"made.{suffix}"), read(table), np.load("made.npy")
    assert_could_be_real(made.astype(real.dtypes[made.columns]) if suffix == "parquet" else made, real)
    assert rows.shape == (9000, 5) and rows.dtype == np.float32 and np.isfinite(rows).all()
    np.testing.assert_allclose(rows[:, :3], made[["visits", "spent", "height"]].astype(float), rtol=1e-6)
    apply("out", None, "guarded.csv", count=100)
    assert set(pd.read_csv("guarded.csv").region) == {"north", "south", "'=west"}


def test_flags_leave_columns_out_and_override_kinds():
    real = shop(300)
    fitted = Synthesizer(**QUICK, ignore=["plan"], label="target", kinds={"visits": "category", "joined": "text"})
    assert list(fitted.fit(real).sample(5)) == ["visits", "region", "spent", "height", "weight", "member"]
    assert "visits" not in fitted.schema_.columns
    assert list(Synthesizer(**QUICK, columns=["height", "region"]).fit(real).sample(5)) == ["region", "height"]
    plain = Synthesizer(**QUICK, preset="standard", kinds=["none"]).fit(real.dropna()).sample(500)
    assert list(plain) == ["visits", "spent", "height", "weight", "member"] and plain.visits.min() < 0
    for settings, said in (
        ({"kinds": ["age=count"]}, "--kinds names age, but"),
        ({"kinds": ["visits=whole"]}, "unknown kind for visits"),
        ({"kinds": ["visits"]}, "as in visits=category"),
        ({"kinds": ["region=time"]}, "region holds no times"),
        ({"missing": ["chol=0"]}, "--missing names chol, but"),
    ):
        with pytest.raises(ValueError, match=said):
            Synthesizer(**QUICK, **settings).fit(real)


def test_a_generator_that_copies_is_found_out(monkeypatch):
    from sw_lightning.estimators import _measuring

    check = _measuring._generator_checks
    monkeypatch.setattr(
        _measuring,
        "_generator_checks",
        lambda data, rows, notes: check(data, data.target.train[: len(rows)] + 1e-3, notes),
    )
    report = Synthesizer(**QUICK).fit(np.random.default_rng(0).normal(size=(700, 8))).report_
    assert (
        report.checks["copied"] == 1
        and report.checks["copied_floor"] < 0.05
        and "copies its training" in report.verdict
    )


def assert_only_features_moved(moved, given):
    assert moved.isna().equals(given.isna()) and moved.dtypes.equals(given.dtypes)
    others = ["id", "region", "plan", "joined", "note", "target"]
    pd.testing.assert_frame_equal(moved[others], given[others])
    assert moved.visits.min() >= 0 and moved.spent.min() >= 0


@pytest.mark.parametrize("preset", ["chain", "standard"])
def test_a_translator_keeps_gaps_and_kinds_in_every_format(preset):
    source, target = shop(shift=1.0), shop(seed=1)
    fitted = Translator(**QUICK, preset=preset, columns=MEASURED).fit(source, target)
    assert_only_features_moved(moved := fitted.transform(source), source)
    gappy = source.weight.isna()
    assert abs(moved.weight.mean() - target.weight.mean()) < 1 and abs(moved.height[gappy].mean() - 170) < 2
    pd.testing.assert_frame_equal(fitted.transform(source[5:9]), moved[5:9], atol=1e-3)
    fitted.save("run")
    for suffix, read in (("csv", pd.read_csv), ("parquet", pd.read_parquet)):
        getattr(source, f"to_{suffix}")(f"in.{suffix}", index=False)
        apply("run", f"in.{suffix}", f"out.{suffix}", raw_text=True)
        assert_only_features_moved(found := read(f"out.{suffix}"), read(f"in.{suffix}"))
        np.testing.assert_allclose(found.weight, moved.weight, rtol=1e-5)
        assert found.visits.equals(moved.visits) and found.member.equals(moved.member)
    export(model := load("run"), "map.pt2")
    rows = fitted.schema_.encode(source[~gappy]).points.float()
    torch.testing.assert_close(torch.export.load("map.pt2").module()(rows), model.predict(rows))


def test_codes_are_gaps_and_come_back_as_they_were(capsys):
    for name, seed in (("a", 0), ("b", 1)):
        table = shop(seed=seed, shift=seed)[["spent", "height", "weight"]].fillna(-9999)
        table.assign(spent=table.spent.astype(object).mask(table.index % 9 == 0, "?")).to_csv(
            f"{name}.csv", index=False
        )
    files = ["--source", "a.csv", "--target", "b.csv", *FLAGS]
    assert "'?' in column spent" in (line := refusal(capsys, "translate", *files)) and "--missing" in line
    recipe("translate", *files, "--missing", "spent=?", out="unnamed")
    assert "missing value: weight=-9999" in "".join(capsys.readouterr())
    recipe("translate", *files, "--missing", "-9999", "spent=?")
    command("apply", "out", "--input", "a.csv", "--output", "moved.csv")
    given, moved = pd.read_csv("a.csv"), pd.read_csv("moved.csv")
    assert (moved.weight == -9999).equals(given.weight == -9999) and (moved.spent == "?").equals(given.spent == "?")
    assert abs(moved.weight[moved.weight > 0].mean() - 80) < 1.5
    assert np.isnan(np.load("out/translated.npy")).any(0).tolist() == [True, False, True]
    assert "far outside" not in "".join(capsys.readouterr())
    given.assign(height=given.height * 10).to_csv("mm.csv", index=False)
    command("apply", "out", "--input", "mm.csv", "--output", "far.csv")
    assert "900 row(s) lie far outside what the run was trained on, in column(s) height." in "".join(
        capsys.readouterr()
    )


def test_a_column_that_begins_with_gaps_is_a_feature():
    table = shop(1500)[["height", "spent"]].assign(late=lambda rows: rows.height.mask(rows.index < 1200))
    table.to_csv("late.csv", index=False)
    assert Synthesizer(**QUICK).fit("late.csv").schema_.columns == ["height", "spent", "late"]


def test_a_harmoniser_takes_a_batch_that_lacks_a_column():
    parts = [
        shop(400, seed, shift).assign(site=site) for seed, (site, shift) in enumerate({"a": 0, "b": 2, "c": 1}.items())
    ]
    parts[2]["weight"] = 0.0
    table = pd.concat(parts, ignore_index=True)
    fitted = Harmonizer(batch="site", missing={"weight": 0}, columns=MEASURED, progress=False)
    fitted.fit(table[table.site != "b"])
    assert_only_features_moved(moved := fitted.partial_fit(table).transform(table), table)
    assert moved.member.equals(table.member) and (moved.weight[800:] == 0).all()
    assert np.ptp(moved.groupby("site").height.mean()) < 2 and np.ptp(moved.groupby("site").weight.mean()[:2]) < 2


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("region", lambda rows: rows.region.replace("south", "east")),
        ("height", lambda rows: rows.height.mask(rows.index % 8 == 0)),
        ("plan", lambda rows: rows.plan.mask(rows.index % 4 == 0)),
        ("joined", lambda rows: rows.joined + pd.Timedelta(60, "D")),
    ],
)
def test_compare_names_the_column_that_changed(name, change):
    found = compare(
        shop(), shop(seed=1).assign(**{name: change}), permutations=199, choice=ColumnChoice(kinds={"joined": "time"})
    )
    assert found.p_value < 0.05 and name in [one.name for one in found.columns[:2] if one.p_value < 0.05]
    assert found.not_compared == ["id", "note"]


def test_two_periods_do_not_differ_by_their_dates_alone():
    found = compare(
        shop(), shop(seed=1).assign(joined=lambda rows: rows.joined + pd.Timedelta(1, "W") * 60), permutations=199
    )
    assert found.p_value > 0.05 and "joined" in found.not_compared


def test_compare_sees_how_categories_go_with_numbers():
    other = shop(seed=1).assign(plan=lambda rows: rows.plan.sample(frac=1, random_state=0).to_numpy())
    found = compare(shop(), other, permutations=199)
    assert found.p_value < 0.05 and found.accuracy > 0.65 and found.columns[0].p_value > 0.05


def test_mixed_tables_of_one_law_give_even_p_values():
    table = shop(4000).drop(columns="joined")
    halves = ((rows[:60], rows[60:]) for rows in (table.sample(150, random_state=seed) for seed in range(60)))
    chances = np.array([compare(*pair, permutations=39, num_slices=8).p_value for pair in halves])
    assert 0.4 < chances.mean() < 0.62 and (chances <= 0.05).mean() < 0.13


@pytest.mark.parametrize("saved", ["%.3f", "%.4g", "%.1f", "half"])
def test_the_precision_of_a_file_is_no_difference(saved):
    rng = np.random.default_rng(0)
    x, y = (pd.DataFrame({"share": rng.integers(8, size=3000) / 7, "z": rng.normal(size=3000)}) for _ in "xy")
    x.to_csv("x.csv", index=False)
    np.save("y.npy", y.to_numpy(np.float16)) if saved == "half" else y.to_csv("y.csv", index=False, float_format=saved)
    other = "y.npy" if saved == "half" else "y.csv"
    assert compare("x.csv", other, permutations=199).p_value > 0.05
    assert compare(x.assign(z=x.z + 0.15), other, permutations=199).p_value < 0.05


def test_fractions_in_counts_are_a_difference():
    rng = np.random.default_rng(0)
    x, y = rng.poisson(1.5, (2, 500, 2))
    assert compare(x, y + rng.normal(0, 0.01, y.shape), permutations=199).p_value < 0.05


def test_use_lines_settles_a_second_table_and_a_total(capsys):
    first, second = (shop(40, seed).set_index("id")[["spent", "height"]] for seed in (0, 1))
    Path("two.csv").write_text(f"{first.to_csv()}\n{second.to_csv()}")
    Path("total.csv").write_text(f"{second.to_csv()}Total,{second.spent.sum()},{second.height.sum()}\n")
    assert "--use-lines 1-42 or --use-lines 43-" in refusal(capsys, "compare", "two.csv", "total.csv")
    assert "--use-lines 1-41, or keep it with 1-42" in refusal(capsys, "compare", "total.csv", "total.csv")
    summary = recipe("compare", "two.csv", "total.csv", "--use-lines", "two.csv=43-", "1-41")
    assert summary["rows"] == [40, 40] and summary["sw2"] == 0
    assert len(compare("total.csv", "total.csv", choice=ColumnChoice(use_lines=["1-42"])).columns) == 2
    assert "as in 1-101" in refusal(capsys, "compare", "two.csv", "two.csv", "--use-lines", "9-3", out="bad")


@pytest.mark.parametrize(
    ("name", "batch", "codes"),
    [
        ("heart", "site", ["--missing", "chol=0", "--columns", "trestbps", "chol", "thalach", "oldpeak"]),
        ("penguins", "island", ["--columns", "*_mm", "*_g"]),
    ],
)
def test_real_tables_go_through_as_they_are(name, batch, codes, real_data):
    given = pd.read_csv(path := real_data / f"tables/{name}.csv.gz")
    command("harmonize", path, "--batch", batch, *codes, "--output", "even.csv")
    assert (even := pd.read_csv("even.csv")).isna().equals(given.isna()) and even[batch].equals(given[batch])
    recipe("generate", "--target", path, *FLAGS, out="run")
    apply("run", None, "made.csv", count=len(given))
    assert list(pd.read_csv("made.csv")) == list(given)
    assert recipe("compare", path, "made.csv")["not_compared"] == []


def test_pandas_types_keep_their_meaning():
    rng = np.random.default_rng(0)
    real = shop(200)[["height"]].assign(
        grade=pd.Categorical(rng.choice([5, 1], 200), [5, 3, 1], ordered=True),
        pair=rng.integers(9, size=(200, 2)).tolist(),
        small=pd.Series(rng.integers(99, size=200), dtype="Int16").mask(rng.random(200) < 0.2),
        large=rng.integers(10**9, 10**10, size=200),
        agreed=pd.Series(rng.random(200) < 0.5, dtype=object).mask(rng.random(200) < 0.2),
    )
    target = real.assign(pair=[[a + 100, b] for a, b in real.pair])
    translator, synthesizer = (
        Translator(columns=["height", "pair*", "small", "large"], **QUICK).fit(real, target),
        Synthesizer(**QUICK).fit(target),
    )
    assert translator.schema_.columns == ["height", "pair[0]", "pair[1]", "small", "large"]
    moved = translator.transform(real)
    assert moved.grade.equals(real.grade) and moved.isna().equals(real.isna())
    # A class with no rows may name someone who was filtered out, so a generator does not list it.
    without_unused = real.assign(grade=real.grade.cat.remove_unused_categories())
    for rows, like in ((moved, real), (synthesizer.sample(200), without_unused)):
        pairs = np.array(rows.pair.tolist())
        assert rows.dtypes.equals(like.dtypes) and rows.grade.notna().all()
        assert rows.agreed.dropna().map(type).eq(bool).all()
        assert pairs.dtype == np.int64 and pairs[:, 0].min() > 95 > pairs[:, 1].max()
    translator.save("mover"), synthesizer.save("maker"), real.to_parquet("real.parquet")
    apply("mover", "real.parquet", "moved.parquet"), apply("maker", None, "made.parquet", count=9)
    assert pd.read_parquet("moved.parquet").small.equals(moved.small.astype("Int64"))
    assert list(pd.read_parquet("made.parquet")) == list(real)
