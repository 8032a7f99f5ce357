"""Tables as NumPy, pandas, R and Excel write them, and which columns are read."""

import csv
import gzip
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

from sw_lightning.datamodules import open_labelled
from sw_lightning.files import ColumnChoice, read_matched, read_points, read_rows

X = np.random.default_rng(0).normal(size=(40, 3)).round(4)
FRAME, KINDS = pd.DataFrame(X, columns=["a", "b", "c"]), np.arange(40) % 2
WORDS = ['"', '"well', "#", "2010", "nan", "it's", 'a"b', '"', *(f"w{i}" for i in range(32))]


def vectors(separator, first=""):
    return lambda path: Path(path).write_text(
        first + "".join(separator.join([word, *map(str, row)]) + "\n" for word, row in zip(WORDS, X, strict=True))
    )


def excel(encoding, separator):
    return lambda path: FRAME.set_axis(["größe", "poids €", "âge"], axis=1).to_csv(
        path, index=False, sep=separator, encoding=encoding
    )


WRITERS = {
    "savetxt.txt": lambda p: np.savetxt(p, np.c_[X, KINDS], header="made today\na b c label", footer="the end"),
    "savetxt.csv": lambda p: np.savetxt(p, np.c_[KINDS, X], header="label,a,b,c", delimiter=","),
    "numbered.csv": lambda p: pd.DataFrame(X).assign(label=KINDS).to_csv(p, index=False),
    "gases.csv": lambda p: FRAME.set_axis(["CO", "NO", "uv_index"], axis=1).to_csv(p, index=False),
    "wavelengths.csv": lambda p: FRAME.set_axis([400.5, 410, 420], axis=1).to_csv(p),
    "ids.csv": lambda p: FRAME.assign(CustomerID=10_000 + 37 * np.arange(40)).to_csv(p, index=False),
    "filtered.csv": lambda p: FRAME.set_axis(7 + 3 * np.arange(40)).to_csv(p),
    "dates.csv": lambda p: FRAME.assign(when=pd.date_range("2020", periods=40, freq="h")).to_csv(p, index=False),
    "notes.csv": lambda p: FRAME.assign(note='one, "two"\nthree').to_csv(p, index=False),
    "words.tsv": vectors("\t"),
    "word2vec.vec": vectors(" ", "40 3\n"),
    "excel.txt": excel("utf-16", "\t"),
    "excel.csv": excel("cp1252", ";"),
    **{f"packed.csv.{suffix}": lambda p: FRAME.to_csv(p, index=False) for suffix in ("gz", "bz2", "xz", "zip")},
    "table.parquet": lambda p: FRAME.set_axis(7 + 3 * np.arange(40)).assign(name="n", id=np.arange(40)).to_parquet(p),
    "lists.parquet": lambda p: pd.DataFrame({"text": "t", "embedding": list(X)}).to_parquet(p),
    "sparse.npz": lambda p: scipy.sparse.save_npz(p, scipy.sparse.csr_matrix(X)),
    "tensors.safetensors": lambda p: save_file({"x": torch.tensor(X), "labels": torch.tensor(KINDS)}, p),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_table_gives_its_numbers(name):
    WRITERS[name](name)
    np.testing.assert_allclose(read_points(name), X, atol=1e-6)


def test_what_r_writes():
    if shutil.which("Rscript") is None:
        pytest.skip("R is not installed")
    FRAME.assign(flag=KINDS == 1, label=np.array(['x "q', "y z"])[KINDS]).to_csv("in.csv", index=False)
    calls = [
        "write.csv(d, '0.csv')",
        "write.csv2(d, '1.csv')",
        "write.table(d, '2.txt')",
        "write.table(d, '3.tsv', sep='\\t', quote=FALSE)",
    ]
    subprocess.run(
        ["Rscript", "-e", f"d <- read.csv('in.csv')[40:1, ]; d$flag <- d$flag == 'True'; {'; '.join(calls)}"],
        check=True,
    )
    for name in ("0.csv", "1.csv", "2.txt", "3.tsv"):
        rows = read_rows(name, labelled=True)
        np.testing.assert_allclose(rows.points, np.c_[X, KINDS][::-1], atol=1e-6)
        assert rows.columns == ["a", "b", "c", "flag"] and rows.labels.tolist() == ["y z", 'x "q'] * 20


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=150)
@given(
    shape=st.tuples(st.integers(6, 30), st.integers(1, 6)),
    dialect=st.sampled_from([(",", "."), (";", "."), (";", ","), ("\t", "."), ("\t", ","), ("|", "."), (" ", ".")]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC]),
    ending=st.sampled_from(["\n", "\r\n", "\r"]),
    index=st.booleans(),
    title=st.sampled_from(["", "Results of the survey\n\n", "# exported by a script\n"]),
    seed=st.integers(0, 999),
)
def test_random_tables_are_read_back(shape, dialect, encoding, quoting, ending, index, title, seed):
    rng = np.random.default_rng(seed)
    values = (rng.normal(size=shape) * 10.0 ** rng.integers(-3, 5, shape[1])).astype(np.float32)
    names, labels = [f"size {place}" for place in range(shape[1])], rng.choice(["café", "caffè", 'a "b", c'], shape[0])
    frame = pd.DataFrame(values, columns=names).assign(Label=labels)
    text = frame.to_csv(sep=dialect[0], decimal=dialect[1], quoting=quoting, index=index, lineterminator="\n")
    Path("a.csv").write_bytes((title + text).replace("\n", ending).encode(encoding))
    rows = read_rows("a.csv", labelled=True)
    assert np.array_equal(rows.points, values) and rows.columns == names
    assert np.array_equal(rows.labels[:, None] == rows.labels, labels[:, None] == labels)


def test_anndata():
    anndata = pytest.importorskip("anndata")
    cells = anndata.AnnData(
        scipy.sparse.csr_matrix(X),
        pd.DataFrame({"type": np.array(["b", "t"])[KINDS]}, index=list(map(str, range(40)))),
        obsm={"X_pca": X[:, :2]},
    )
    cells.var_names = ["g1", "g2", "g3"]
    cells.write_h5ad("a.h5ad")
    np.testing.assert_allclose(read_points("a.h5ad:X_pca"), X[:, :2], atol=1e-6)
    np.testing.assert_allclose(read_points("a.h5ad", columns=["g3"]), X[:, 2:], atol=1e-6)
    assert open_labelled("a.h5ad:x_pca", choice=ColumnChoice(label="type")).classes == ["b", "t"]


def test_columns_are_matched_by_name_and_a_mismatch_is_named():
    FRAME.to_csv("a.csv", index=False)
    FRAME[["c", "a", "b"]].rename(columns=str.upper).assign(batch=3.5).to_csv("b.csv", index=False)
    np.save("c.npy", X)
    with pytest.raises(ValueError, match="only b.csv has batch"):
        read_matched(["a.csv", "b.csv"])
    for choice in (ColumnChoice(ignore=["batch"]), ColumnChoice(columns=["a,b", "c"])):
        first, *others = read_matched(["a.csv", "b.csv", "c.npy"], choice)
        assert all(torch.equal(first.points, other.points) for other in others)
    with pytest.raises(ValueError, match="--ignore names btach"):
        read_matched(["a.csv", "b.csv"], ColumnChoice(ignore=["btach"]))


@pytest.mark.parametrize(
    ("frame", "flag", "settled"),
    [
        (FRAME.assign(patient=1001 + np.arange(40)), "--ignore patient", {"ignore": ["patient"]}),
        (FRAME.assign(species=KINDS), "--label species", {"label": "species"}),
        (FRAME.assign(price=[f"${value}" for value in range(40)]), "--ignore the column", {"columns": [1, 2, 3]}),
        (FRAME.iloc[:, :2].set_axis([1990, 2000], axis=1), "--header", {"header": True}),
    ],
)
def test_doubt_names_the_flag_that_settles_it(frame, flag, settled):
    frame.to_csv("a.csv", index=False)
    with pytest.raises(ValueError, match=flag):
        read_points("a.csv")
    np.testing.assert_allclose(read_points("a.csv", **settled), X[:, : min(3, frame.shape[1])], atol=1e-6)


def test_file_names_are_no_labels_and_no_byte_is_replaced():
    FRAME.assign(file=[f"img{i // 2}.png" for i in range(40)]).to_csv("a.csv", index=False)
    with pytest.raises(ValueError, match="--label"):
        open_labelled("a.csv")
    FRAME.assign(label=np.array(["кот", "пёс"])[KINDS]).to_csv("b.csv", index=False, encoding="koi8-r")
    assert open_labelled("b.csv", choice=ColumnChoice(encoding="koi8-r")).classes == ["кот", "пёс"]
    with pytest.raises(ValueError, match="not utf-8 text"):
        read_points("b.csv", encoding="utf-8")


def test_a_ragged_row_and_a_table_past_the_limit_are_refused(monkeypatch):
    Path("a.csv").write_text(FRAME.to_csv(index=False) + "1.5,2.5\n")
    with pytest.raises(ValueError, match="line 42 has 2 cells"):
        read_points("a.csv")
    monkeypatch.setattr("sw_lightning.files._arrays.MAX_ARRAY_BYTES", 1000)
    Path("b.csv.gz").write_bytes(gzip.compress(b"1,2\n" * 1000))
    with pytest.raises(ValueError, match="past the limit"):
        read_points("b.csv.gz")


@pytest.mark.parametrize(
    ("separator", "cell", "value"),
    [
        (",", '"1,234.5"', 1234.5),
        (";", "1.234.567,5", 1234567.5),
        (";", "1\xa0234,5", 1234.5),
        (",", "(180.5)", -180.5),
        (",", "0.5-", -0.5),
        (",", "\uff11\uff12\uff0e\uff15", 12.5),
    ],
)
def test_typeset_numbers_that_mean_one_thing_are_read(separator, cell, value):
    half = "0,5" if separator == ";" else "0.5"
    rows = [f"sep={separator}", *(separator.join(row) for row in ("ab", (cell, half), (half, half), (half, half)))]
    Path("a.csv").write_text("\n".join(rows), "utf-8")
    assert read_rows("a.csv").points.tolist() == [[value, 0.5], [0.5, 0.5], [0.5, 0.5]]


@pytest.mark.parametrize("error", ["#DIV/0!", "#N/A", "#NAME?"])
def test_a_spreadsheets_error_in_the_first_cell_is_no_comment(error):
    Path("a.csv").write_text(f"a,b\n{error},2.5\n1.5,2.5\n3.5,4.5\n")
    with pytest.raises(ValueError, match="line 2"):
        read_rows("a.csv")
