"""Everything that only a real GPU can show, in one command. The tables go to a Markdown file.

It runs the GPU tests, the README's command on all devices, the translator at several efforts, its two steps with and
without CUDA graphs, the loss under TF32, and the loss beside its peers. ``--simulated`` tries the parts that can run
on the tests' simulated device, at tiny sizes. Its times then mean nothing.
"""

import argparse
import contextlib
import io
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path

import torch
from _common import interleaved_ms, print_table, silence
from _large_tasks import SOURCE_CLASSES, perceptron_c2st
from _map_tasks import task_rows
from device_work import simulated_device, watched_phases
from torch import Tensor

from sw_lightning import ResidualTranslator, Translator, sliced_wasserstein
from sw_lightning.maps import FlowNetwork

ROOT = Path(__file__).parents[1]


def script(*arguments: str) -> None:
    done = subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True, timeout=600)
    print(done.stdout if arguments[0].startswith("benchmarks") else f"```text\n{done.stdout.strip()}\n```")
    if done.returncode:
        raise RuntimeError(done.stderr)


def efforts(options: argparse.Namespace) -> None:
    phases = watched_phases()
    busy = defaultdict[str, list[float]](list)

    def watch() -> None:
        query = ["nvidia-smi", "--id=0", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", "-lms", "200"]
        for line in subprocess.Popen(query, stdout=subprocess.PIPE, text=True).stdout or ():
            busy[phases[-1]].append(float(line))

    if not options.simulated:
        threading.Thread(target=watch, daemon=True).start()
    rows = []
    for name, effort in product(("latents", "components") if options.pictures else ("cells",), options.efforts):
        task = task_rows(name, options.data, options.pictures, SOURCE_CLASSES)
        assert task.source is not None
        translator = Translator(effort=effort, progress=False, steps=2 if options.simulated else None)
        busy.clear()
        with contextlib.redirect_stdout(io.StringIO()):
            translator.fit(task.source, task.target)
        stages = [
            f"{one['name']} {one['seconds']} s"
            + (f" to {one['quality']['c2st_network']:.1%}" if one["quality"] else "")
            for one in translator.summary_["stages"]
        ]
        shares = [f"{phase} {statistics.fmean(samples):.0f}%" for phase, samples in list(busy.items())]
        c2st = perceptron_c2st(translator.transform(task.inputs).cpu(), task.real)
        rows.append([name, effort, translator.summary_["seconds"], c2st, "; ".join(stages), "; ".join(shares)])
    print_table(["Task", "Effort", "Seconds", "C2ST", "Each phase's seconds and C2ST", "The GPU's busy share"], rows)


def graphs(device: torch.device, all_efforts: list[float]) -> None:
    def replayed(step: Callable[[], object]) -> Callable[[], object]:
        with torch.cuda.stream(torch.cuda.Stream()):  # capture needs a warm-up on another stream
            for _ in range(3):
                step()
        torch.cuda.synchronize()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            step()
        return graph.replay

    def gradient(network: FlowNetwork, rows: Tensor, passes: int) -> object:
        with torch.autocast("cuda", torch.bfloat16, enabled=rows.is_cuda, cache_enabled=False):
            moved = rows + network(rows, passes)
        loss = moved.square().mean() if passes == 1 else sliced_wasserstein(moved, rows + 1, num_slices=256)
        return torch.autograd.grad(loss, list(network.parameters()))

    table = []
    for effort in all_efforts:
        method = ResidualTranslator.presets["chain"].with_effort(effort)
        assert method.teaching is not None
        network = FlowNetwork([65, *method.hidden_widths(64), 65]).to(device)
        sizes = {"Flow matching": (method.teaching.batch_size, 1), "SW": (method.batch_size, method.passes)}
        for name, (count, passes) in sizes.items():
            step = partial(gradient, network, torch.randn(count, 65).to(device), passes)
            ms = interleaved_ms({"eager": step} | ({"graph": replayed(step)} if device.type == "cuda" else {}), 9)
            table.append([name, effort, ms["eager"], ms.get("graph", ""), ms["eager"] / ms.get("graph", float("nan"))])
    print_table(["Step", "Effort", "Eager, ms", "As a graph, ms", "Gain"], table)


def tf32(device: torch.device) -> None:
    x, y, directions = (torch.randn(count, 512, dtype=torch.float64) for count in (2048, 2048, 64))
    errors = {}
    torch.set_float32_matmul_precision("high")
    try:
        for offset in (0, 100, 1000):
            clouds = (x + offset, 1.1 * y + offset)
            found = sliced_wasserstein(*(one.float().to(device) for one in clouds), directions=directions)
            errors[offset] = abs(found.item() / sliced_wasserstein(*clouds, directions=directions).item() - 1)
    finally:
        torch.set_float32_matmul_precision("highest")
    print_table(["The rows' offset", "Relative error, against float64"], errors.items())
    if max(errors.values()) > 1e-2:
        raise RuntimeError("the loss is wrong under TF32")


def main() -> int:
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--data", type=Path, help="DATA of docs/results.md; without it the efforts are left out")
    flags.add_argument("--pictures", type=Path, help="FASHION of docs/results.md, for the two large tasks")
    flags.add_argument("--efforts", type=float, nargs="+", default=[1, 8, 32])
    flags.add_argument("--output", type=Path, default=Path("gpu_check.md"))
    flags.add_argument("--simulated", action="store_true")
    options = flags.parse_args()
    if not ((count := torch.cuda.device_count()) or options.simulated):
        print("Skipped: there is no GPU.")
        return 0
    silence()
    device = simulated_device().DEVICE if options.simulated else torch.device("cuda")
    title = "The simulated device" if options.simulated else f"{count} x {torch.cuda.get_device_name()}"
    sections, failures = [f"# {title}, torch {torch.__version__}"], 0
    with tempfile.TemporaryDirectory() as folder:
        commands = {
            "GPU tests": ["-m", "pytest", "-q", "tests/test_device/test_gpu.py"],
            "The main job": [
                *f"recipes/ffhq_translate.py --slicer sw --devices {count} --out".split(),
                f"{folder}/run",
            ],
            "The loss": ["benchmarks/loss_speed.py", "--device", "cuda", "--only", "speed", "batches", "graphs"],
            "A training step": ["benchmarks/step_overhead.py", "--device", "cuda"],
        }
        parts = {} if options.simulated else {name: partial(script, *one) for name, one in commands.items()}
        parts |= {"TF32": partial(tf32, device), "CUDA graphs": partial(graphs, device, options.efforts)}
        for name, part in (parts | ({"Efforts": partial(efforts, options)} if options.data else {})).items():
            started, verdict = time.monotonic(), "passed"
            with contextlib.redirect_stdout(text := io.StringIO()):
                try:
                    part()
                except Exception:  # time on a GPU is scarce, so the other parts still run
                    print(f"```text\n{traceback.format_exc()}```")
                    failures, verdict = failures + 1, "FAILED"
            sections += [f"## {name}: {verdict} in {time.monotonic() - started:.0f} s", text.getvalue().strip()]
            print(sections[-2], flush=True)
            options.output.write_text("\n\n".join(sections) + "\n", encoding="utf-8")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
