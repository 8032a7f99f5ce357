"""Ranking sources, and slicers for labelled sets."""

import numpy as np
import pytest
import torch
from support import command

from sw_lightning import DatasetFlow, dataset_distance, spherical_sliced_wasserstein
from sw_lightning.labelled import rank_sources


def labelled(count, shift=0.0, loud=0.0):
    """Two classes differ in the first column alone, with a deviation of 1. ``loud`` moves all the others."""
    labels = torch.arange(count) % 2
    rows = torch.randn(count, 6) + loud * (torch.arange(6) > 0)
    rows[:, 0] += 8 * labels + shift
    return rows, labels


def test_the_distance_is_the_shift_along_the_discriminant_whatever_the_names():
    rows, labels = labelled(2000, 1.0)
    sources = {
        "far": labelled(2000, 2.0),
        "renamed": (rows, np.array(["b", "a"])[labels]),
        "loud": labelled(2000, 0, 2),
    }
    ranked = rank_sources(sources, labelled(4000))
    assert [name for name, _ in ranked] == ["loud", "renamed", "far"]
    assert [distance for _, distance in ranked] == pytest.approx([0, 0.1**0.5, 2 * 0.1**0.5], abs=0.1)


def test_a_source_in_other_units_is_nearer_than_one_whose_classes_overlap():
    rows, labels = labelled(2000)
    blurred = rows + 3 * torch.randn(2000, 6)
    found = dict(rank_sources({"halved": (rows / 2, labels), "blurred": (blurred, labels)}, labelled(4000)))
    # Halving moves the centre from 4 to 2, and halves the spread of 17^0.5. The blurred rows' spread is 26^0.5.
    assert found["halved"] == pytest.approx((0.1 * (4 + 17 / 4)) ** 0.5, rel=0.1)
    scale = (17 / 26) ** 0.5
    squared = (4 - 4 * scale) ** 2 + (10**0.5 * scale - 1) ** 2 + 0.1 * (26**0.5 - 17**0.5) ** 2
    assert found["blurred"] == pytest.approx(squared**0.5, rel=0.1)


def test_a_small_source_is_no_further_than_a_large_one():
    sources = {(size, copy): labelled(size, 0.5) for size in (24, 1000) for copy in range(40)}
    squares = {name: distance**2 for name, distance in rank_sources(sources, labelled(2000))}
    small, large = (np.mean([squares[size, copy] for copy in range(40)]) for size in (24, 1000))
    assert small == pytest.approx(large, abs=0.12)


def test_a_source_that_lacks_a_class_is_behind_one_that_has_both():
    rows, labels = labelled(400)
    sources = {"one": (rows[labels == 0], labels[labels == 0]), "both": labelled(50, 0.5)}
    assert rank_sources(sources, labelled(400))[0][0] == "both"


def test_the_slicer_classes_overlooks_what_parts_no_classes():
    target, loud, shifted = labelled(2000), labelled(400, 0, 2), labelled(400, 1.5)
    for slicer, is_loud_further in (("sw", True), ("qmc", True), ("classes", False)):
        first, second = (dataset_distance(*source, *target, slicer=slicer) for source in (loud, shifted))
        assert (first > second) == is_loud_further


def test_a_slicer_with_no_meaning_is_refused_by_name():
    x = torch.nn.functional.normalize(torch.randn(30, 3))
    assert spherical_sliced_wasserstein(x, x.abs(), slicer="qmc", num_slices=2000) == pytest.approx(
        spherical_sliced_wasserstein(x, x.abs(), num_slices=2000).item(), rel=0.1
    )
    with pytest.raises(ValueError, match="maxsw"):
        spherical_sliced_wasserstein(x, x, slicer="maxsw")
    with pytest.raises(ValueError, match="maxsw"):
        DatasetFlow(*labelled(20), *labelled(20), slicer="maxsw")


def test_measurements_are_no_classes():
    with pytest.raises(ValueError, match="no classes"):
        dataset_distance(torch.randn(100, 3), torch.rand(100), *labelled(100))


def test_the_command_ranks_files_and_names_the_ties(capsys):
    sets = {"target": labelled(600), "far": labelled(300, 3), "near": (near := labelled(300)), "same": near}
    for name, (rows, labels) in sets.items():
        np.savez(f"{name}.npz", points=rows, labels=labels)
    command("distance", "far.npz", "near.npz", "same.npz", "--target", "target.npz", "--out", "out")
    lines = [line for line in capsys.readouterr().out.splitlines() if "+-" in line]
    assert "cannot be told apart from 2" in lines[0] and lines[2].endswith("far.npz")
