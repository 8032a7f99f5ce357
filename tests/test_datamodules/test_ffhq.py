import shutil
from http.server import SimpleHTTPRequestHandler
from pathlib import Path

import numpy as np
import pytest
import torch
from support import on_ranks, served

from sw_lightning.datamodules import CloudsDataModule, FFHQLatentsDataModule


@pytest.fixture
def folder(tmp_path):
    """70 rows, each of which holds its own number."""
    made = tmp_path / "faces"
    made.mkdir()
    np.save(made / "latents.npy", np.arange(70, dtype=np.float16).repeat(3).reshape(70, 3))
    np.save(made / "gender.npy", np.resize(["male", "female", ""], 70))
    np.save(made / "age.npy", np.resize([-1.0, 0, 9, 10, 18], (70, 1)))
    return made


def splits(*arguments, **settings):
    data = FFHQLatentsDataModule(*arguments, **settings)
    data.prepare_data()
    data.setup()
    return [rows[:, 0].int().tolist() for rows in (*data.source, *data.target)]


def test_tasks_leave_out_unknown_labels_and_hold_out_the_last_seventh(folder):
    assert splits(folder, "M2F") == [[*range(0, 60, 3)], [60, 63, 66, 69], [*range(1, 60, 3)], [61, 64, 67]]
    assert splits(folder, "a2c")[1::2] == [[64, 69], [61, 62, 66, 67]]
    assert splits(folder, "c2a")[:2] == splits(folder, "a2c")[2:] and splits(folder, "f2m")[:2] == splits(folder)[2:]


def test_the_real_labels_give_the_papers_sizes(real_data, tmp_path):
    for name in ("gender.npy", "age.npy"):
        shutil.copyfile(real_data / "ffhq_labels" / name, name)
    np.save("latents.npy", np.zeros((70_000, 2), np.float32))
    sizes = [len(rows) for task in ("m2f", "a2c") for rows in splits(tmp_path, task)]
    assert sizes == [26_732, 4351, 32_816, 5572, 48_786, 8104, 8345, 1405]


@pytest.mark.parametrize("respell", [np.char.upper, lambda labels: labels.astype("S"), lambda labels: labels[:, None]])
def test_labels_as_users_save_them(folder, respell):
    expected = splits(folder)
    np.save(folder / "gender.npy", respell(np.load(folder / "gender.npy")))
    assert splits(folder) == expected


def test_bad_folders_are_errors_and_never_the_demo(folder):
    np.save(folder / "gender.npy", np.array(["male"] * 69))
    with pytest.raises(ValueError, match=r"gender.npy.*\(69,\).*70 rows"):
        splits(folder)
    with pytest.raises(FileNotFoundError, match="nowhere does not exist"):
        splits("nowhere")
    with pytest.raises(ValueError, match="3 features and the target has 4"):
        CloudsDataModule(np.zeros((9, 3)), np.zeros((9, 4))).setup()


def first_batches():
    rows = torch.arange(700.0)[:, None]
    data = CloudsDataModule(rows, rows, batch_size=11, steps_per_epoch=2)
    return list(data.train_dataloader()), data.source.held_out


def test_ranks_share_out_independent_batches_of_training_rows():
    batches, held_out = first_batches()
    (first, _), (second, _) = on_ranks(first_batches, 2)
    for whole, *parts in zip(batches, first, second, strict=True):
        assert torch.equal(whole[0], torch.cat([part[0] for part in parts])) and len(whole[0].unique()) == 11
        assert not torch.equal(*whole) and not torch.isin(whole[0], held_out).any()
    assert len(held_out) == 100 and not torch.equal(batches[0][0], batches[1][0])


def test_a_download_is_found_again_without_flags(folder):
    with served(folder) as url:
        assert splits(download=True, mirror=url) == splits(folder)
    assert splits() == splits(folder)


class CutsOff(SimpleHTTPRequestHandler):
    def copyfile(self, source, output):
        output.write(source.read(300) if "latents" in self.path else source.read())


@pytest.mark.parametrize("fault", ["cut off", "web page", "missing"])
def test_a_broken_download_leaves_no_half_file(folder, fault):
    if fault != "cut off":
        (folder / "latents.npy").unlink()
    if fault == "web page":
        (folder / "latents.npy").write_text("<html>Too many users</html>")
    with served(folder, CutsOff) as url, pytest.raises(OSError, match="could not download.*latents.npy"):
        splits("fetched", download=True, mirror=url)
    assert sorted(path.name for path in Path("fetched").iterdir()) == ["age.npy", "gender.npy"]
