"""The files that every run's folder holds, and the two that describe it."""

import json
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

import yaml

from sw_lightning._common.paths import naming, replacing
from sw_lightning.formats import FORMAT, check_format

CONFIG, SUMMARY, RECORD = "config.yaml", "summary.json", "run.json"
CHECKPOINT, DECODER = "checkpoints/last.ckpt", "decoder.npz"
_HEADER = re.compile(r"# sw-lightning ([\w-]+), config format (\d+)")


class Config(NamedTuple):
    recipe: str
    format: int
    text: str

    @property
    def settings(self) -> dict[str, Any]:
        return yaml.safe_load(self.text)


def read_config(path: Path) -> Config | None:
    """None if no run wrote the file."""
    text = path.read_bytes().decode("utf-8", "surrogateescape") if path.is_file() else ""
    if (header := _HEADER.match(text)) is None:
        return None
    check_format(str(path), int(header[2]))
    return Config(header[1], int(header[2]), text)


def config_text(recipe: str, settings: dict[str, Any]) -> str:
    return f"# sw-lightning {recipe}, config format {FORMAT}\n" + yaml.safe_dump(
        settings, sort_keys=False, allow_unicode=True
    )


@dataclass
class Record:
    """What a run found out, as against what it was told. Runs of format 1 have none.

    Attributes:
        inputs: A digest of each input's contents, by its flag.
        written: The files that the run wrote, relative to its folder.
        columns: The features' names.
        picture_shape: (C, H, W), if the run encoded pictures.
        job: The cluster job and command that began it.
        kind: What an estimator was fitted to: an "array", a "tensor", a "frame" or a "file". None for a command.
    """

    format: int = FORMAT
    inputs: dict[str, str] = field(default_factory=dict)
    written: list[str] = field(default_factory=list)
    columns: list[str] | None = None
    picture_shape: list[int] | None = None
    job: list[str] | None = None
    kind: str | None = None

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        if not (folder / RECORD).exists():
            return None
        with naming(folder / RECORD):
            saved = json.loads((folder / RECORD).read_text(encoding="utf-8"))
            if not (isinstance(saved, dict) and {"format", "written"} <= set(saved)):
                raise ValueError("it is no record of a run; move it, or use another folder")
        check_format(str(folder / RECORD), saved["format"])
        return cls(**saved)

    def save(self, folder: Path) -> None:
        with replacing(folder / RECORD) as partial:
            partial.write_text(json.dumps(asdict(self), indent=2) + "\n", encoding="utf-8")
