"""Helpers that several test files share."""

import json
import multiprocessing
import os
import runpy
import socket
import sys
import tempfile
import threading
import time
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import lightning.pytorch
import ot
import torch
import torch.distributed as dist

ROOT = Path(__file__).parents[1]


def trainer(package=lightning.pytorch, **settings):
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    defaults = {"accelerator": "cpu", "limit_val_batches": 0}
    if dist.is_initialized():
        defaults |= {"devices": dist.get_world_size(), "strategy": "ddp"}
    return package.Trainer(**{**quiet, **defaults, **settings})


def clouds(n=40, m=40, d=5, dtype=torch.float64, seed=0):
    generator = torch.Generator().manual_seed(seed)
    x, y = (torch.randn(count, d, dtype=dtype, generator=generator) for count in (n, m))
    return x, 1.5 * y + 0.5


def embedded(count, k, d):
    """An isotropic k-dimensional cloud in R^d."""
    return torch.randn(count, k) @ torch.linalg.qr(torch.randn(d, k)).Q.T


def unit_directions(count, d, dtype=torch.float64):
    return torch.nn.functional.normalize(torch.randn(count, d, dtype=dtype))


def pot_w2(x, y, a=None, b=None):
    x, y = (torch.as_tensor(cloud).detach().double().numpy() for cloud in (x, y))
    a, b = (ot.unif(len(c)) if w is None else (w.double() / w.double().sum()).numpy() for c, w in ((x, a), (y, b)))
    return float(ot.emd2(a, b, ((x[:, None] - y[None]) ** 2).sum(2), numItermax=10**7)) ** 0.5


def shard(rows):
    """This rank's rows. The shares are uneven, and of three ranks or more the second gets none."""
    if not dist.is_initialized():
        return rows
    cuts = [len(rows) * share // 10 for share in {2: [3], 3: [6, 6], 4: [2, 2, 7]}[dist.get_world_size()]]
    return rows.tensor_split(cuts)[dist.get_rank()]


def on_ranks(function, ranks, *arguments):
    """Call a test file's top-level function in real gloo processes, and return each one's result."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["ot", "pytest", "sw_lightning.callbacks", "sw_lightning.modules"])
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        call = (function.__code__.co_filename, function.__name__, arguments)
        processes = [context.Process(target=_rank, args=(call, rank, ranks, port, folder)) for rank in range(ranks)]
        for process in processes:
            process.start()
        deadline = time.monotonic() + 200
        for process in processes:
            process.join(max(0, deadline - time.monotonic()))
            process.kill()
        assert [process.exitcode for process in processes] == [0] * ranks
        return [torch.load(Path(folder, str(rank)), weights_only=False) for rank in range(ranks)]


def _rank(call, rank, ranks, port, folder):
    path, name, arguments = call
    os.environ.update(LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group("gloo", rank=rank, world_size=ranks, timeout=timedelta(seconds=120))
    torch.save(runpy.run_path(path)[name](*arguments), Path(folder, str(rank)))
    dist.barrier()
    dist.destroy_process_group()


@contextmanager
def served(folder, handler=SimpleHTTPRequestHandler):
    """The URL of a local server for ``folder``."""
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(handler, directory=str(folder))) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def recipe(name, *arguments, out="out"):
    """Run a recipe in this process, and return its summary."""
    command(name, *arguments, "--out", out, *([] if "--accelerator" in arguments else ["--accelerator", "cpu"]))
    return json.loads(Path(out, "summary.json").read_text())


def command(*arguments):
    """Run ``sw-lightning`` with these arguments, in this process."""
    from sw_lightning.recipes._command import main

    given, sys.argv = sys.argv, ["sw-lightning", *map(str, arguments)]
    try:
        main()
    finally:
        sys.argv = given


def refusal(capsys, name, *arguments, out="out"):
    """The one line with which a recipe turns down its input."""
    import pytest

    capsys.readouterr()
    with pytest.raises(SystemExit) as stop:
        command(name, *arguments) if name in ("apply", "export", "harmonize") else recipe(name, *arguments, out=out)
    (line,) = (line for line in capsys.readouterr().err.splitlines() if line.startswith("error"))
    assert stop.value.code == 1
    return line
