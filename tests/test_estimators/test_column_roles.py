"""Values and flags decide what a column is for, and each column moves as far as the evidence says."""

import shlex

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_iris
from support import command, recipe, refusal

from sw_lightning import Harmonizer, Synthesizer, Translator, compare

QUICK = {"steps": 2, "hidden": [8], "accelerator": "cpu", "progress": False}
SECOND = np.repeat([0, 1], 200)


def scans(seed=0):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.normal(size=(400, 8)) + SECOND[:, None]).add_prefix("PC")
    return table.assign(site=np.where(SECOND, "b", "a"), code=[f"p{at}" for at in range(400)])


def harmonized(table, **settings):
    return Harmonizer(batch="site", progress=False, **settings).fit_transform(table)


@pytest.mark.parametrize("name", ["target", "id", "year", "phone", "NO"])
@pytest.mark.parametrize("are_counts", [False, True])
def test_a_name_never_keeps_a_measurement_from_moving(name, are_counts):
    table = scans()[["PC0", "PC1", "site", "code"]].rename(columns={"PC1": name})
    if are_counts:
        table[["PC0", name]] = (2000 + 10 * table[["PC0", name]]).astype(int)
    harmonizer = Harmonizer(batch="site", progress=False)
    moved = harmonizer.fit_transform(table)
    assert np.ptp(moved.groupby("site")[name].mean()) < 0.2 * np.ptp(table.groupby("site")[name].mean())
    assert harmonizer.report_.changes[name] == pytest.approx((moved[name] - table[name]).abs().mean(), rel=1e-3)
    assert f"{name} {harmonizer.report_.changes[name]:.3g}" in str(harmonizer.report_)


def test_a_mixed_table_stops_with_a_line_that_then_works(capsys):
    table = scans().assign(age=25 + 40 * SECOND + np.arange(400) % 9, sick=["yes", "no"] * 200)
    table.rename(columns={"PC0": "left lobe"}).to_csv("scans.csv", index=False)
    said = refusal(capsys, "harmonize", "scans.csv", "--batch", "site")
    assert "counts: age; words that repeat: sick" in said
    assert "could name age, sick" in said
    proposed = shlex.split(said[said.index("--columns") : said.index("(in Python")])
    assert proposed == ["--columns", "left lobe", "PC*"]
    command("harmonize", "scans.csv", "--batch", "site", *proposed, "--output", "even.csv")
    even = pd.read_csv("even.csv")
    assert even[["age", "sick", "code"]].equals(table[["age", "sick", "code"]])
    assert np.ptp(even.groupby("site").PC7.mean()) < 0.2


def test_a_pattern_leaves_out_what_other_flags_name_and_must_match():
    table = scans()
    assert harmonized(table, columns=["pc*"], ignore=["PC7"]).PC7.equals(table.PC7)
    with pytest.raises(ValueError, match=r"--columns names gene\*"):
        harmonized(table, columns=["gene*"])


def test_row_names_are_no_counts():
    table = pd.DataFrame(np.random.default_rng(0).poisson(20 + 9 * SECOND[:, None], (400, 2))).add_prefix("gene")
    table.assign(site=SECOND).to_csv("genes.csv")
    for given in ("genes.csv", pd.read_csv("genes.csv")):
        assert Harmonizer(batch="site", progress=False).fit(given).schema_.columns == ["gene0", "gene1"]


def test_zeros_and_a_shared_ceiling_stay():
    rng = np.random.default_rng(0)
    dose = np.where(rng.random(400) < 0.5, 0, rng.gamma(4, 5, 400) * (1 + SECOND))
    table = scans()[["site"]].assign(dose=dose, score=np.minimum(10, rng.normal(9 - SECOND, 1.2)))
    moved = harmonized(table)
    assert (moved.dose[dose == 0] == 0).all()
    assert (moved.score[table.score == 10] == 10).all()
    assert moved.score.max() == 10
    assert np.ptp(moved[dose > 0].groupby("site").dose.mean()) < 5  # from 20
    assert np.ptp(moved.groupby("site").score.mean()) < 0.2


@pytest.mark.parametrize("width", [3, 100])
def test_a_shift_in_one_column_is_removed_however_many_are_sound(width):
    for seed in range(3):
        values = np.random.default_rng(seed).normal(size=(400, width))
        values[:, 0] += SECOND
        moved = Harmonizer(progress=False).fit_transform(values, batch=SECOND)
        assert abs(moved[200:, 0].mean() - moved[:200, 0].mean()) < 0.25


@pytest.mark.parametrize("lacking", [0, 1, 2])
def test_a_species_that_one_lab_lacks_is_not_made_up(lacking):
    values, species = load_iris(return_X_y=True)
    second = np.arange(150) % 2 == 0
    rows = ~(second & (species == lacking))
    truth, second = values[rows], second[rows]
    moved = Harmonizer(reference=False, progress=False).fit_transform(truth + 0.4 * second[:, None], batch=second)
    assert np.abs(moved - truth)[second].mean() < 0.2


@pytest.mark.parametrize("relation_differs", [False, True])
def test_a_translator_leaves_a_column_that_does_not_differ(relation_differs):
    rng = np.random.default_rng(1)  # about one sound column in a hundred differs by chance

    def lab(gain, tie):
        u, v, w = rng.normal(size=(3, 900))
        return pd.DataFrame({"u": gain * np.exp(0.4 * u), "v": tie * u + (1 - tie**2) ** 0.5 * v, "w": np.exp(w)})

    source, target = lab(1.5, 0.6), lab(1, -0.6 if relation_differs else 0.6)
    translator = Translator(**QUICK).fit(source, target)
    translator.save("run")
    moved = Translator.load("run").transform(source)
    assert moved.w.equals(source.w)
    assert moved.v.equals(source.v) != relation_differs
    assert moved.u.mean() == pytest.approx(target.u.mean(), rel=0.05)
    assert moved.u.corr(moved.v) == pytest.approx(target.u.corr(target.v), abs=0.1)


def test_compare_tests_numbers_whatever_their_name_and_asks_about_those_with_none_in_common(capsys):
    rng = np.random.default_rng(0)
    first = pd.DataFrame({"area": rng.normal(size=200), "price_id": 1000 * rng.integers(20, 40, 200), "batch": 1})
    second = first.assign(price_id=first.price_id + 9000, batch=2)
    found = compare(first, second, permutations=99)
    assert (found.columns[0].name, found.p_value, found.not_compared) == ("price_id", 0.01, ["batch"])
    first.to_csv("a.csv", index=False)
    second.assign(price_id=2 * first.price_id).to_csv("b.csv", index=False)
    said = refusal(capsys, "compare", "a.csv", "b.csv")
    assert [
        flag for flag in ("--group price_id", "--columns area price_id", "--ignore price_id") if flag not in said
    ] == []
    assert recipe("compare", "a.csv", "b.csv", "--columns", "area", "price_id")["differing_columns"] == ["price_id"]
    assert recipe("compare", "a.csv", "b.csv", "--ignore", "price_id", out="other")["p_value"] > 0.5


@pytest.mark.parametrize("are_paired", [False, True])
def test_groups_give_even_p_values_and_still_show_a_change(are_paired):
    def chance(seed, shift=0.0):
        rng = np.random.default_rng(seed)
        person = np.repeat(range(40), rng.integers(2, 14, 40))
        table = pd.DataFrame(rng.normal(size=(40, 2))[person] + 0.5 * rng.normal(size=(len(person), 2))).add_prefix("x")
        table = table.assign(
            who=person // 2 if are_paired else person, sex=np.where(rng.random(40) < 0.5, "f", "m")[person]
        )
        first, second = table[person % 2 == 0], table[person % 2 == 1]
        return compare(first, second.assign(x0=second.x0 + shift), group="who", permutations=99, num_slices=8).p_value

    chances = np.array([chance(seed) for seed in range(30)])
    assert 0.38 < chances.mean() < 0.65
    assert (chances <= 0.05).sum() <= 4
    assert chance(0, shift=2.5) < 0.05


@pytest.fixture(scope="module")
def patients():
    rng = np.random.default_rng(0)
    came = pd.Timestamp("2023-01-01") + pd.to_timedelta(rng.integers(0, 365, 900), "D")
    rare, common = (
        [f"{letter}{at}" for at in rng.integers(0, count, 900)] for letter, count in (("R", 150), ("C", 20))
    )
    table = pd.DataFrame({"left": came + pd.to_timedelta(rng.integers(1, 8, 900), "D"), "came": came})
    table = table.assign(born=pd.Timestamp("1950-01-01") + pd.to_timedelta(rng.integers(0, 9000, 900), "D"))
    table = table.assign(income=rng.lognormal(8, 0.6, 900).round(2), region=["NA", "EU", "AS"] * 300)
    table = table.assign(dx=np.where(rng.random(900) < 0.3, rare, common), price=1000 * rng.integers(20, 90, 900) + 995)
    return table, Synthesizer(**QUICK).fit(table).sample(9000)


def test_generated_rare_classes_become_other(patients):
    real, made = (table.dx.value_counts(normalize=True) for table in patients)
    assert made["other"] == pytest.approx(0.3, abs=0.06)
    assert (made - real).max() < 0.02


def test_generated_ends_are_nobodys(patients):
    real, made = patients
    assert not real.income.isin([made.income.min(), made.income.max()]).any()


def test_generated_dates_keep_their_order_and_their_gaps(patients):
    real, made = patients
    assert (made.left - made.came).dt.days.mean() == pytest.approx(4, abs=0.3)
    assert (made.left >= made.came).all()
    assert made.came.std() / real.came.std() == pytest.approx(1, abs=0.1)


def test_a_frames_na_is_a_word_and_repeated_prices_are_no_id(patients):
    real, made = patients
    assert (made.region == "NA").mean() == pytest.approx(1 / 3, abs=0.05)
    assert list(made) == list(real)
