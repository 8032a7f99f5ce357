"""Users' point files, as they are really saved."""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from sw_lightning.files import _arrays, read_points

CLEAN = np.array([[1.5, -2, 30, 4], [0.25, 5, 6, -7], [8, 9.75, 1, 2], [3, 4, 5.5, 6], [7, 1, 2, 9.5]], np.float32)


def table(separator=",", decimal="."):
    return "".join(separator.join(f"{value:g}".replace(".", decimal) for value in row) + "\n" for row in CLEAN)


@pytest.mark.parametrize("dtype", ["float16", "float64", ">f4", "int64", "uint8"])
@pytest.mark.parametrize("layout", [np.asarray, np.asfortranarray, lambda array: array.reshape(5, 2, 2)])
def test_any_dtype_and_layout(dtype, layout):
    clean = abs(4 * CLEAN)
    np.save("a.npy", layout(clean.astype(dtype)))
    points = read_points("a.npy")
    assert torch.equal(points, torch.from_numpy(clean)) and points.is_contiguous()


def test_archives_tensors_and_awkward_paths():
    folder = Path("mes données")
    folder.mkdir()
    np.savez_compressed(folder / "é 1.npz", Latents=CLEAN, labels=np.arange(5))
    np.savez("two.npz", a=CLEAN, b=-CLEAN)
    torch.save(torch.tensor(CLEAN, requires_grad=True).bfloat16(), "a.PT")
    torch.save({"x": torch.tensor(CLEAN)}, "b.pt")
    for name in (folder / "é 1.npz", "two.npz:a", "a.PT", "b.pt"):
        assert np.array_equal(read_points(name), CLEAN)
    with pytest.raises(ValueError, match="choose one, as in two.npz:a"):
        read_points("two.npz")


TABLES = {
    "plain": table(),
    "header": "a,b,c,d\n" + table(),
    "tabs": "a\tb\tc\td\n" + table("\t"),
    "decimal commas": "a;b;c;d\n" + table(";", ","),
    "byte-order mark and CRLF": "\ufeff" + table().replace("\n", "\r\n"),
    "title and empty rows": "My points\n\nA,B,C,D\n" + table().replace("\n", "\n,,,\n", 2) + "\n\n",
    "typeset minus": table().replace("-", "\N{MINUS SIGN}"),
    "spaces": table(", "),
    "trailing separator": table().replace("\n", ",\n"),
    "pandas": pd.DataFrame(CLEAN).to_csv(),
    "pandas without index": pd.DataFrame(CLEAN).to_csv(index=False),
    "pandas without header": pd.DataFrame(CLEAN).to_csv(header=False),
    "id and text": pd.DataFrame(CLEAN, columns=list("abcd"))
    .assign(ID=[7, 3, 9, 2, 4], note="a, b")
    .to_csv(index=False),
    "numeric label": pd.DataFrame(CLEAN, columns=list("abcd")).assign(Label=[0, 1, 0, 1, 1]).to_csv(index=False),
}


@pytest.mark.parametrize("text", TABLES.values(), ids=TABLES)
def test_tables_give_the_clean_points(text):
    Path("a.csv").write_bytes(text.encode())
    assert np.array_equal(read_points("a.csv"), CLEAN)


class Payload:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


def broken_files():
    np.save("whole.npy", CLEAN)
    np.savez("whole.npz", CLEAN)
    torch.save(torch.tensor(CLEAN), "whole.pt")
    for suffix in ("npy", "npz", "pt"):
        Path(f"cut.{suffix}").write_bytes(Path(f"whole.{suffix}").read_bytes()[:-30])
    np.save("objects.npy", np.array([Payload()]), allow_pickle=True)
    np.save("nan.npy", np.where(CLEAN == 9.75, np.nan, CLEAN))
    np.save("text.npy", CLEAN.astype(str))
    np.save("none.npy", CLEAN[:0])
    torch.save(Payload(), "code.pt")
    Path("pickle.npy").write_bytes(pickle.dumps(Payload()))
    Path("page.npy").write_text("<!DOCTYPE html><title>Quota exceeded</title>")
    Path("gap.csv").write_text(table().replace("9.75", ""))
    Path("empty.csv").touch()
    Path("sheet.xlsx").touch()


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("cut.npy", "truncated"),
        ("cut.npz", "truncated"),
        ("cut.pt", "truncated"),
        ("objects.npy", "object array"),
        ("code.pt", "never unpickled"),
        ("pickle.npy", "not a NumPy array"),
        ("page.npy", "web page"),
        ("nan.npy", "NaN.*row 2"),
        ("text.npy", "real numbers"),
        ("none.npy", "shape"),
        ("gap.csv", "line 3 has nothing in column 2"),
        ("empty.csv", "empty"),
        ("sheet.xlsx", "not a zip file"),
    ],
)
def test_a_broken_file_gets_one_line_with_its_name_and_cause(name, cause):
    broken_files()
    with pytest.raises(ValueError, match=f"^cannot read {name}: .*{cause}.*$"):
        read_points(name)
    assert not Path("unpickled").exists()


def test_an_array_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(_arrays, "MAX_ARRAY_BYTES", 10)
    np.save("a.npy", CLEAN)
    with pytest.raises(ValueError, match="past the limit"):
        read_points("a.npy")
