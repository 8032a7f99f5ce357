"""Where a fast path cannot be had, the loss is still right."""

import os
import subprocess
import sys

import pytest
import torch

from sw_lightning import sliced_wasserstein
from sw_lightning.transport import _products

CHECK = """
import torch, warnings
from sw_lightning import sliced_wasserstein
with warnings.catch_warnings(record=True) as warned:
    warnings.simplefilter("always")
    for _ in range(2):
        x = torch.arange(5.0)[:, None].requires_grad_()
        sliced_wasserstein(x, x.detach() + 3).backward()
        assert torch.allclose(x.grad, torch.tensor(-6 / 5))
print(sum("portable path" in str(one.message) for one in warned))
"""


def warnings_after(prelude, **variables):
    done = subprocess.run(
        [sys.executable, "-c", prelude + CHECK], env=os.environ | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return int(done.stdout)


@pytest.mark.parametrize("missing", ["llvmlite.ir", "numba.cpython.unsafe.numbers"])
def test_a_missing_private_hook_gives_one_warning(missing):
    assert warnings_after(f"import sys; sys.modules[{missing!r}] = None") == 1


def test_no_folder_for_the_cache_is_no_error():
    """Root can write anywhere, so Numba is made to find every folder unwritable."""
    prelude = "import tempfile\ndef refuse(*a, **k): raise PermissionError()\ntempfile.TemporaryFile = refuse\n"
    assert warnings_after(prelude) == 0


def test_a_changed_onednn_operator_gives_one_warning(monkeypatch):
    if not torch.backends.mkldnn.is_available():
        pytest.skip("this torch has no oneDNN")
    x, y, directions = torch.randn(600, 512), torch.randn(600, 512), torch.eye(3, 512)
    expected = sliced_wasserstein(x, y, directions=directions, backend="portable")
    monkeypatch.setattr(_products, "_onednn_linear", lambda: None)
    _products._onednn_works.cache_clear()
    with pytest.warns(UserWarning, match="oneDNN") as warned:
        torch.testing.assert_close([sliced_wasserstein(x, y, directions=directions) for _ in "ab"], [expected] * 2)
    _products._onednn_works.cache_clear()
    assert len(warned) == 1


@pytest.mark.parametrize("team", [True, False])
@pytest.mark.parametrize("shape", [(3000, 3), (3, 900, 2), (2000, 20)])
def test_any_number_of_threads_agrees(shape, team, monkeypatch):
    if not team:
        monkeypatch.setattr("sw_lightning._common.threads._torchs_team", lambda: None)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    x, y, directions = torch.randn(shape).requires_grad_(), torch.randn(shape), torch.randn(41, shape[-1])
    values = [sliced_wasserstein(x, y, directions=directions, backend=one).sum() for one in ("auto", "portable")]
    torch.testing.assert_close(*((value, torch.autograd.grad(value, x)) for value in values), atol=3e-5, rtol=1e-4)
