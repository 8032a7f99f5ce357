"""Where the arithmetic of the README's command runs, on the simulated device of the tests. It says nothing of time.

Torch's operations are counted as ``torch.utils.flop_counter`` does. A launch is an operator that the device runs, and
a wait is a read of one of its values. NumPy, SciPy, POT and scikit-learn always run on the CPU, and are timed.
Any arguments, such as ``--effort 8``, go to the command.
"""

import cProfile
import pstats
import sys
import tempfile
import time
from collections import Counter, defaultdict
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from _common import print_table
from lightning.pytorch import Trainer
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from sw_lightning.estimators import _networks
from sw_lightning.fitting import _fit, _teaching
from sw_lightning.modules import _network
from sw_lightning.recipes import ffhq_translate

PHASES = {
    "Training on SW, with validation": (Trainer, "fit"),
    "The start, and the sliced steps": (_network, "begin"),
    "Pairing rows": (_fit, "paired"),
    "Flow matching": (_teaching, "_descend"),
    "Later stages": (_network, "finish"),
    "Report": (_networks, "measured"),
}
LIBRARIES = {"numpy", "scipy", "ot", "sklearn"}


class Meter(TorchDispatchMode):
    def __init__(self, sim: Any) -> None:
        super().__init__()
        self.sim = sim
        self.phases = watched_phases()
        self.counts: dict[str, Counter[str]] = defaultdict(Counter)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with self.sim.counting() as costs:
            result = op(*args, **kwargs or {})
        counts = self.counts[self.phases[-1]]
        counts.update(launches=costs.launches.total(), waits=costs.syncs.total())
        if formula := flop_registry.get(op.overloadpacket):
            counts["cpu" if args[0].is_cpu else "device"] += formula(*args, **kwargs or {}, out_val=result)
        return result


def watched_phases() -> list[str]:
    """A list whose last entry is from now on the phase that is running."""
    phases = ["Reading and pictures"]

    def watched(phase: str, function: Any) -> Any:
        def run(*args: Any, **kwargs: Any) -> Any:
            phases.append(phase)
            try:
                return function(*args, **kwargs)
            finally:
                phases.pop()

        return run

    for phase, (owner, name) in PHASES.items():
        setattr(owner, name, watched(phase, getattr(owner, name)))
    return phases


def simulated_device() -> Any:
    """The tests' device, on which every Trainer of this process then runs."""
    tests = Path(__file__).parents[1] / "tests"
    sys.path[:0] = [str(tests), str(tests / "test_device")]
    with patch.object(torch.distributed, "get_world_size", return_value=1):
        sim = import_module("test_simulated").simulated()
    patch.object(SingleDeviceStrategy, "root_device", property(lambda _: sim.DEVICE)).start()
    patch.object(CPUAccelerator, "setup_device").start()
    return sim


def run_command() -> None:
    with tempfile.TemporaryDirectory() as out:
        ffhq_translate.main(["--slicer", "sw", "--accelerator", "cpu", "--out", out, *sys.argv[1:]])


def library_seconds() -> tuple[float, float]:
    """The seconds of a plain run before its report: in all, and in the other libraries."""
    profile, started = cProfile.Profile(), time.perf_counter()
    with patch.object(_networks, "measured", side_effect=StopIteration), profile:
        try:
            run_command()
        except StopIteration:
            total = time.perf_counter() - started
    inside = 0.0
    for (file, _, name), (_, _, own, _, _) in pstats.Stats(profile).stats.items():  # type: ignore[attr-defined]
        if LIBRARIES.intersection(Path(file).parts) or "numpy" in name:
            inside += own
    return total, inside


def main() -> None:
    # Torch accepts a new device only before its first backward pass, so the plain run comes second.
    with Meter(simulated_device()) as meter:
        run_command()
    rows = [
        [phase, one["device"] / 1e9, one["cpu"] / 1e9, one["launches"], one["waits"]]
        for phase, one in meter.counts.items()
    ]
    print_table(["Phase", "GFLOP on the device", "On the CPU", "Launches", "Waits"], rows)
    fitting = sum((one for phase, one in meter.counts.items() if phase != "Report"), Counter[str]())
    print(f"\nThe report aside, {fitting['device'] / (fitting['device'] + fitting['cpu']):.1%} runs on the device.")
    patch.stopall()
    print("{:.0f} s before the report, of which {:.1f} s in the other libraries.".format(*library_seconds()))


if __name__ == "__main__":
    main()
