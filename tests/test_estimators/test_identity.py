"""Free shares, kept columns, and the harmoniser."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from support import command, recipe, refusal

from sw_lightning import Harmonizer, Translator
from sw_lightning.metrics import apart, batch_share, kept_share
from sw_lightning.stages import Batch, Problem, fit_steps, free_shares, gaussian_map

FEATURES = ["x0", "x1", "x2", "x3"]
QUICK = {"steps": 10, "hidden": [8], "batch_size": 64, "accelerator": "cpu", "progress": False}
CENTRES = {"a": [0, 0, 0, 0], "b": [10, 0, 0, 0], "c": [0, 12, 0, 0]}


def lab(counts, shift=0.0, seed=0, site="one", gain=1.0):
    rng = np.random.default_rng(seed)
    kinds = rng.permutation(np.repeat(list(counts), list(counts.values())))
    rows = gain * (np.array([CENTRES[kind] for kind in kinds]) + rng.normal(size=(len(kinds), 4))) + np.multiply(
        shift, [1, -1, 1, 1]
    )
    return pd.DataFrame(rows, columns=FEATURES).assign(kind=kinds, site=site)


def errors(moved):
    """How far each kind's mean is from where it belongs."""
    return {kind: np.linalg.norm(rows[FEATURES].mean() - CENTRES[kind]) for kind, rows in moved.groupby("kind")}


@pytest.mark.parametrize(
    ("source", "target", "shift"),
    [
        ({"a": 480, "b": 120}, {"a": 120, "b": 480}, 1.5),
        ({"a": 400}, {"a": 100, "b": 500}, 1.5),
        ({"a": 150, "b": 450}, {"a": 400}, 1.5),
        ({"a": 300, "b": 300}, {"a": 300, "c": 300}, 1.0),
        ({"a": 400, "b": 100, "c": 100}, {"a": 100, "b": 150, "c": 400}, 20.0),
    ],
    ids=[
        "swapped shares",
        "only the target has b",
        "only the source has b",
        "each has its own",
        "a shift past the gaps",
    ],
)
def test_free_shares_find_the_batch_effect_and_no_more(source, target, shift):
    found = []
    for seed in range(0, 10, 2):
        x, y = lab(source, shift, seed), lab(target, seed=seed + 1)
        rows = Batch(*(torch.tensor(one[FEATURES].to_numpy()).float() for one in (x, y)))
        chain = fit_steps([free_shares, gaussian_map], Problem.of(rows))[0]
        x[FEATURES] = chain(torch.tensor(x[FEATURES].to_numpy()).float()).numpy()
        found.append(errors(x))
    assert all(error < (0.5 if kind in target else 2) for kind, error in pd.DataFrame(found).median().items())


def test_the_report_says_who_changed_and_names_the_cure():
    source, target = lab({"a": 560, "b": 140}, 1.5), lab({"a": 140, "b": 560}, seed=1)
    forced, free = (
        Translator(label="kind", ignore=["site"], shares=shares, **QUICK).fit(source, target)
        for shares in ("equal", "free")
    )
    assert forced.report_.qualities["model"].kept < 0.6 and "kept" in forced.report_.worse_than["start"]
    assert "--shares free" in forced.report_.verdict and "--shares free" not in free.report_.verdict
    assert free.summary_["kept"] > 0.98 and free.summary_["apart"] < 0.65 < free.report_.qualities["start"].apart
    assert max(errors(free.transform(lab({"a": 300, "b": 300}, 1.5, 2))).values()) < 0.7
    assert len(free.report_.plot().axes) == 4


def test_a_kept_class_is_matched_with_itself_wherever_it_lies(capsys):
    source, target = lab({"a": 300, "b": 100}), lab({"a": 100, "b": 300}, seed=1)
    source["x0"] = 10 - source.x0  # the two kinds have changed places
    source.loc[source.kind == "b", "x2"] *= 3
    gaps = source.assign(kind=source.kind.str.upper().where(source.index % 3 > 0))
    gaps.to_csv("a.csv", index=False)
    target.to_csv("b.csv", index=False)
    recipe(
        "translate",
        "--source",
        "a.csv",
        "--target",
        "b.csv",
        "--keep",
        "kind",
        "--columns",
        "x*",
        "--steps",
        5,
        "--hidden",
        8,
        "--logger",
        "none",
    )
    source.drop(columns="kind").to_csv("bare.csv", index=False)
    for name in ("a", "bare"):
        command("apply", "out", "--input", f"{name}.csv", "--output", f"moved_{name}.csv")
        moved = pd.read_csv(f"moved_{name}.csv").assign(kind=source.kind)
        assert max(errors(moved).values()) < 0.5 and moved.groupby("kind").x2.std().between(0.75, 1.3).all()
    as_a, as_b = (Translator.load("out").transform(source.assign(kind=kind)).x0 for kind in "ab")
    assert (as_b - as_a).median() > 10
    assert "no value of site in common" in refusal(
        capsys,
        "translate",
        "--source",
        "a.csv",
        "--target",
        (target.assign(site="two").to_csv("c.csv"), "c.csv")[1],
        "--keep",
        "site",
        "--columns",
        "x*",
        out="new",
    )
    assert "no such column" in refusal(
        capsys, "translate", "--source", "a.csv", "--target", "b.csv", "--keep", "typo", "--columns", "x*", out="new"
    )


def test_the_ffhq_layout_keeps_gender_or_age(capsys, tmp_path):
    rng = np.random.default_rng(0)
    age, gender = rng.integers(-1, 70, 600), rng.choice(["male", "female", ""], 600)
    for name, values in {
        "latents": rng.normal(size=(600, 3)) + age[:, None] / 20,
        "age": age,
        "gender": gender,
    }.items():
        np.save(f"{name}.npy", values)
    flags = ("--data", tmp_path, "--steps", 2, "--hidden", 4, "--logger", "none")
    assert recipe("translate", *flags, "--keep", "age")["kept"] > 0.5
    assert recipe("translate", *flags, "--keep", "gender", "--task", "a2c", out="young")["settings"]["keep"] == [
        "gender"
    ]
    assert "no value of gender in common" in refusal(capsys, "translate", *flags, "--keep", "gender", out="new")


def labs():
    parts = [
        lab({"a": 200, "b": 60}, 0, 0, "one"),
        lab({"a": 50, "b": 150}, 1.5, 1, "two", 1.1),
        lab({"b": 12}, -1, 2, "Tiny"),
    ]
    table = pd.concat(parts).sample(frac=1, random_state=0)
    return table.assign(note="=1+1")


@pytest.fixture(scope="module")
def harmonizer():
    return Harmonizer(batch="site", reference="ONE", label="kind", ignore=["note"], progress=False).fit(labs())


def test_batches_move_to_the_reference_and_the_rest_of_the_table_stays(harmonizer):
    table, moved = labs(), harmonizer.transform(labs())
    pd.testing.assert_frame_equal(moved.drop(columns=FEATURES), table.drop(columns=FEATURES))
    np.testing.assert_allclose(moved[moved.site == "one"][FEATURES], table[table.site == "one"][FEATURES], atol=1e-5)
    assert all(max(errors(rows).values()) < 0.9 for _, rows in moved.groupby("site"))
    assert (
        "as far as those show: Tiny" in harmonizer.report_.verdict and harmonizer.report_.qualities["model"].kept == 1
    )
    assert np.array_equal(harmonizer.transform(table[FEATURES].to_numpy(), batch=table.site), moved[FEATURES])


def test_a_new_batch_is_refused_and_then_added_without_moving_the_others(harmonizer, capsys):
    new = lab({"a": 30, "b": 120}, -2, 5, "three")
    harmonizer.save("run")
    new.to_csv("new.csv", index=False)
    assert "three, and only one, Tiny, two are known; add it with harmonize --extend" in refusal(
        capsys, "apply", "run", "--input", "new.csv", "--output", "moved.csv"
    )
    command("harmonize", "new.csv", "--extend", "run", "--out", "wider", "--output", "moved.csv")
    assert max(errors(pd.read_csv("moved.csv")).values()) < 0.7
    assert Harmonizer.load("wider").transform(labs()).equals(harmonizer.transform(labs()))


def test_the_command_is_the_estimator_and_its_run_exports(harmonizer):
    labs().to_csv("labs.csv", index=False)
    command(
        "harmonize",
        "labs.csv",
        "--batch",
        "site",
        "--reference",
        "one",
        "--label",
        "kind",
        "--ignore",
        "note",
        "--output",
        "moved.csv",
        "--out",
        "run",
    )
    moved, expected = pd.read_csv("moved.csv"), harmonizer.transform(labs())
    np.testing.assert_allclose(moved[FEATURES], expected[FEATURES], atol=1e-4)
    assert set(moved.note) == {"'=1+1"} and Harmonizer.load("run").report_ == harmonizer.report_
    command("export", "run", "--output", "map.pt2")
    rows, numbers = (
        torch.tensor(labs()[FEATURES].to_numpy()).float(),
        torch.tensor([harmonizer.batches_.index(site) for site in labs().site]),
    )
    np.testing.assert_allclose(torch.export.load("map.pt2").module()(rows, numbers), expected[FEATURES], atol=1e-4)


def test_an_ages_slope_survives_sites_that_differ_in_age():
    rng, parts = np.random.default_rng(0), []
    for site, usual in enumerate([30, 45, 60, 70]):
        age = rng.normal(usual, 8, 150)
        parts.append(
            pd.DataFrame(0.1 * age[:, None] + rng.normal(size=(150, 4)) - 1.2 * site, columns=FEATURES).assign(
                age=age, site=site
            )
        )
    table = pd.concat(parts)
    moved = Harmonizer(batch="site", keep=["age"], held_out=0, progress=False).fit_transform(table)
    np.testing.assert_allclose(np.polyfit(table.age, moved[FEATURES], 1)[0], 0.1, rtol=0.2)
    assert batch_share(moved[FEATURES], table.site, table.age) < 0.03 and moved[
        FEATURES
    ].mean().tolist() == pytest.approx(table[FEATURES].mean().tolist(), abs=0.05)
    with pytest.warns(UserWarning, match="age is confounded with the batch"):
        Harmonizer(batch="site", keep=["age"], progress=False).fit(
            table[table.site < 2].assign(age=lambda own: own.age + 100 * own.site)
        )


def test_anndata_gets_a_new_matrix_and_keeps_its_own():
    anndata, table = pytest.importorskip("anndata"), labs().reset_index(drop=True).rename(index=str)
    cells = anndata.AnnData(
        np.ones((len(table), 2)), table[["site", "kind"]], obsm={"X_pca": table[FEATURES].to_numpy()}
    )
    cells.write_h5ad("cells.h5ad")
    assert Harmonizer(batch="site", keep="kind", progress=False).fit_transform(cells) is cells
    command("harmonize", "cells.h5ad", "--batch", "site", "--keep", "kind", "--output", "new.h5ad")
    written = anndata.read_h5ad("new.h5ad")
    np.testing.assert_allclose(written.obsm["X_pca_sw"], cells.obsm["X_pca_sw"], atol=1e-5)
    assert (
        (written.X == 1).all()
        and np.array_equal(written.obsm["X_pca"], table[FEATURES])
        and written.obs.equals(cells.obs)
    )
    assert batch_share(cells.obsm["X_pca_sw"], pd.factorize(table.site)[0], table.kind == "a") < 0.02


def test_in_a_pipeline_a_test_row_has_no_say(harmonizer):
    table = labs().query("site != 'Tiny'")
    steps = (
        Harmonizer(batch="site", columns=FEATURES, held_out=0, progress=False),
        make_column_transformer(("passthrough", FEATURES)),
        LogisticRegression(),
    )
    assert cross_val_score(make_pipeline(*steps), table.drop(columns="kind"), table.kind, cv=2).min() > 0.98
    np.testing.assert_allclose(
        harmonizer.transform(table[:1])[FEATURES], harmonizer.transform(table)[:1][FEATURES], atol=1e-5
    )


def test_the_measures_on_known_cases():
    x, y, kinds = *torch.randn(2, 600, 2), torch.arange(600) % 2
    x, y = x + 20 * kinds[:, None], y + 20 * kinds[:, None]
    assert (
        kept_share(x, kinds, y, kinds) == 1
        and kept_share(x, kinds.where(torch.arange(600) >= 150, 1 - kinds), y, kinds) == 0.75
    )
    assert apart(x, kinds, y, kinds) == pytest.approx(0.5, abs=0.05) and apart(
        x + torch.tensor([2.0, 0]), kinds, y, kinds
    ) == pytest.approx(0.84, abs=0.04)
    assert batch_share(torch.randn(600, 9) + 2 * kinds[:, None], kinds) == pytest.approx(0.5, abs=0.03)


@pytest.mark.parametrize(("gain", "share"), [(1.3, 0.75), (1.6, 0.8), (1.0, 0.5)])
def test_a_stretch_that_no_shift_aligns_is_undone(gain, share):
    rng = np.random.default_rng(0)
    first, second = (
        rng.normal(size=(1300, 3)) + np.where(rng.random((1300, 1)) < own, [7, 0, 3], [0, 4, 0])
        for own in (0.25, share)
    )
    rows = np.concatenate([first, gain * second + [1, 2, -3]])
    moved = Harmonizer(reference="a", held_out=0).fit_transform(rows, batch=["a"] * 1300 + ["b"] * 1300)
    assert np.abs(moved[1300:] - second).mean() < 0.2
