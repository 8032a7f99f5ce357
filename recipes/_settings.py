"""A run's settings: from flags, from a config file, or from the run that is resumed."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from jsonargparse import ArgumentParser

from sw_lightning._runs._files import Config, read_config
from sw_lightning._runs._options import Options
from sw_lightning.formats import earlier_settings

_NOT_SETTINGS = ("config", "out", "overwrite", "resume")


def settings_of(options: Options) -> dict[str, Any]:
    return {name: value for name, value in options.as_dict().items() if name not in _NOT_SETTINGS}


def parse(parser: ArgumentParser, arguments: Sequence[str]) -> Options:
    options = parser.parse_args(list(arguments))
    for config in filter(None, (read_config(Path(str(path))) for path in options.config or [])):
        options = parser.parse_args(list(arguments), namespace=_defaults_for(parser, config))
    for name, value in settings_of(options).items():
        if value is None and parser.get_default(name) is not None:
            raise ValueError(f"the setting {name} is empty; give it a value, or leave it out")
    return options


def _defaults_for(parser: ArgumentParser, config: Config) -> Options:
    defaults = parser.get_defaults()
    for name, value in earlier_settings(config.recipe, config.format).items():
        if name in defaults:
            defaults[name] = value
    return defaults


def resumed(
    parser: ArgumentParser, arguments: Sequence[str], config: Config, free: Collection[str], folder: Path
) -> Options:
    """The saved settings, with the flags on top. Only those in ``free`` may differ."""
    saved, written = parser.parse_string(config.text), config.settings
    for name, value in _defaults_for(parser, config).items():
        if name not in written:
            saved[name] = value
    options = parser.parse_args(list(arguments), namespace=saved.clone())
    for name, value in settings_of(options).items():
        # A config file may leave a size to the preset, or the preset to the recipe. The run has filled those in.
        if value == parser.get_default(name) and value in (None, "auto") and name != "lr":
            options[name] = saved[name]
        elif name not in free and value != saved[name]:
            raise ValueError(
                f"the run in {folder} has --{name.replace('_', '-')} {saved[name]}, and cannot go on with {value}; "
                "leave that flag out, or start a new run"
            )
    return options
