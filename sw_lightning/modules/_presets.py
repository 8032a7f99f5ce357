"""The settings that a translator's or generator's ``preset`` stands for."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from sw_lightning._checks import choose
from sw_lightning.modules._networks import Potential, paper_network, smooth_network


@dataclass(frozen=True)
class Preset:
    name: str | None
    hidden: Sequence[int]
    network: Callable[[Sequence[int]], nn.Module] = paper_network
    slicer: str = "sw"
    num_slices: int = 50
    momentum: float = 0.0
    adam_rate: float = 2e-3
    adam_betas: tuple[float, float] = (0.5, 0.99)

    def filling_in(
        self, slicer: object, num_slices: int | None, momentum: float | None, optimizer: object
    ) -> dict[str, Any]:
        """Those arguments of ``SWModule``, with this preset's values for any that were not given."""
        return {
            "slicer": self.slicer if slicer is None else slicer,
            "num_slices": self.num_slices if num_slices is None else num_slices,
            "momentum": momentum if momentum is not None else self.momentum if optimizer is None else 0.0,
            "optimizer": optimizer,
        }


_STANDARD = Preset("standard", (256, 256), smooth_network, num_slices=128, momentum=0.9)
TRANSLATOR_PRESETS = {
    None: Preset(None, (1024, 1024)),
    "standard": _STANDARD,
    "optimal": replace(
        _STANDARD,
        name="optimal",
        hidden=(64, 64),
        network=Potential,
        adam_rate=7e-3,
        adam_betas=(0.9, 0.99),
    ),
}
GENERATOR_PRESETS = {
    None: Preset(None, (256, 512, 1024)),
    "standard": replace(_STANDARD, slicer="learned"),
}


def find_preset(name: str | None, presets: dict[str | None, Preset]) -> Preset:
    return presets[None if name is None else choose("preset", name, [key for key in presets if key])]
