"""On a machine with GPUs: run the GPU tests, the main job on all devices, and the speed tables, within eight minutes.

The tables go to a Markdown file, in the form that the manual shows. Without a GPU it says so and does nothing.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

ROOT = Path(__file__).parents[1]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("gpu_check.md"))
    output = parser.parse_args().output
    if not (devices := torch.cuda.device_count()):
        print("Skipped: there is no GPU.")
        return 0
    sections, failures = [f"# {devices} x {torch.cuda.get_device_name()}, torch {torch.__version__}"], 0
    with tempfile.TemporaryDirectory() as folder:
        parts = {
            "GPU tests": (180, ["-m", "pytest", "-q", "tests/test_device/test_gpu.py"]),
            "The main job": (
                120,
                ["recipes/ffhq_translate.py", "--slicer", "sw", "--devices", str(devices), "--out", f"{folder}/run"],
            ),
            "The loss": (100, ["benchmarks/loss_speed.py", "--device", "cuda", "--only", "speed", "batches", "graphs"]),
            "A training step": (70, ["benchmarks/step_overhead.py", "--device", "cuda"]),
        }
        for title, (seconds, arguments) in parts.items():
            started = time.monotonic()
            try:
                done = subprocess.run(
                    [sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True, timeout=seconds
                )
                passed, text = done.returncode == 0, done.stdout + done.stderr * (done.returncode != 0)
            except subprocess.TimeoutExpired:
                passed, text = False, f"It did not end within {seconds} s."
            failures += not passed
            is_table = passed and arguments[0].startswith("benchmarks")
            sections.append(f"## {title}: {'passed' if passed else 'FAILED'} in {time.monotonic() - started:.0f} s")
            sections.append(text.strip() if is_table else f"```text\n{text.strip()}\n```")
            print(sections[-2], flush=True)
            output.write_text("\n\n".join(sections) + "\n", encoding="utf-8")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
