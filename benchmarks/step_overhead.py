"""A translator step through Lightning, with the callback and logging, beside the bare network's step.

The contenders take turns after every few steps, inside one run, so that a drifting machine affects all alike.
"""

import statistics
import tempfile
import time
from copy import deepcopy
from typing import Any

import torch
from _common import fit, parser, print_table
from lightning.pytorch import Callback
from lightning.pytorch.loggers import TensorBoardLogger

from sw_lightning import ResidualTranslator
from sw_lightning.callbacks import ESSFCallback
from sw_lightning.datamodules import FFHQLatentsDataModule

SIZES = {"small": (256, (256, 256)), "paper": (2048, (1024, 1024))}
# One turn covers one refresh of the callback's estimate.
TURN = 50


def now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


class TimedESSF(ESSFCallback):
    """Adds up the time spent in the callback's hooks. A difference of whole runs would drown in their noise."""

    seconds = 0.0

    def __init__(self) -> None:
        super().__init__()
        for hook in ("on_train_batch_start", "on_train_batch_end"):
            setattr(self, hook, self._timed(getattr(self, hook)))

    def _timed(self, hook: Any) -> Any:
        def timed(*args: Any, **kwargs: Any) -> Any:
            start = time.perf_counter()
            result = hook(*args, **kwargs)
            self.seconds += time.perf_counter() - start
            return result

        return timed


class Turns(Callback):
    """Times each Lightning step from the end of the last one, and runs bare steps in between."""

    def __init__(self, essf: TimedESSF, steps_per_turn: int) -> None:
        self.essf, self.steps_per_turn = essf, steps_per_turn
        self.resumed = self.callback_seconds = 0.0
        self.whole: list[float] = []
        self.bare: list[float] = []

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if trainer.global_step < 10 or trainer.global_step % self.steps_per_turn:
            return
        if trainer.global_step == 10:
            self.network = deepcopy(pl_module.network)
            self.optimizer = torch.optim.SGD(self.network.parameters(), lr=1e-6)
            self.upstream, self.essf.seconds = torch.randn_like(batch[0]) / len(batch[0]), 0.0
        else:
            self.whole.append(now() - self.resumed)
            start = now()
            for _ in range(self.steps_per_turn):
                self.optimizer.zero_grad()
                (batch[0] + self.network(batch[0])).backward(self.upstream)
                self.optimizer.step()
            self.bare.append(now() - start)
        self.callback_seconds, self.resumed = self.essf.seconds, now()


def main() -> None:
    options, rows = parser(__doc__, data=False).parse_args(), []
    for name, (batch_size, hidden) in SIZES.items():
        steps = TURN * (2 if name == "paper" and options.device == "cpu" else 20)
        data, essf = FFHQLatentsDataModule(batch_size=batch_size, steps_per_epoch=steps + 10), TimedESSF()
        turns = Turns(essf, 2 if options.device == "cpu" else 10)
        with tempfile.TemporaryDirectory() as folder:
            logging = {"logger": TensorBoardLogger(folder), "log_every_n_steps": 10}
            fit(ResidualTranslator(512, hidden), data, steps + 10, [essf, turns], options.device, **logging)
        whole, bare = (1000 * statistics.mean(times) / turns.steps_per_turn for times in (turns.whole, turns.bare))
        rows.append([name, bare, whole, f"{whole / bare - 1:+.1%}", f"{turns.callback_seconds / sum(turns.whole):.1%}"])
    print_table(["Sizes", "Bare step, ms", "Whole step, ms", "Difference", "The callback's share"], rows)


if __name__ == "__main__":
    main()
