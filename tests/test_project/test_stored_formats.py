"""What earlier releases wrote keeps opening. The fixtures are never rewritten."""

import json
import shutil

import numpy as np
import pytest
import torch
from support import ROOT, recipe

from sw_lightning import DatasetFlow, ParticleFlow, ResidualTranslator, SWGenerator

FIXTURES = ROOT / "tests" / "fixtures" / "format-1"
MODULES = {"translate": ResidualTranslator, "generate": SWGenerator, "flow": ParticleFlow, "dataset-flow": DatasetFlow}


@pytest.mark.parametrize("name", MODULES)
def test_a_checkpoint_gives_what_it_gave(name):
    module = MODULES[name].load_from_checkpoint(FIXTURES / name / "checkpoints/last.ckpt", "cpu", weights_only=True)
    with torch.no_grad():
        result = module.particles if "flow" in name else module.eval()(torch.eye(2))
    np.testing.assert_allclose(result.detach(), np.load(FIXTURES / "expected.npz")[name], rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", MODULES)
def test_a_run_resumes_from_its_config(name):
    shutil.copytree(FIXTURES / name, "out")
    shutil.copy(FIXTURES / "points.npz", ".")
    old, new = json.loads((FIXTURES / name / "summary.json").read_text()), recipe(name, "--resume", "--steps", 40)
    assert new["steps"] == 40 and new["sw2"] < new["sw2_start"] == old["sw2_start"]
    assert set(old) <= set(new) and (old["settings"] | {"steps": 40}).items() <= new["settings"].items()


def test_a_later_format_is_refused_by_name():
    checkpoint = torch.load(FIXTURES / "flow/checkpoints/last.ckpt", weights_only=True)
    checkpoint["sw_lightning"]["format"] = 99
    torch.save(checkpoint, "later.ckpt")
    with pytest.raises(ValueError, match="format 99.*upgrade"):
        ParticleFlow.load_from_checkpoint("later.ckpt")
