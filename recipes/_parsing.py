"""From a command line and its config files to a recipe's flags."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

from sw_lightning.formats import read_config
from sw_lightning.recipes._flags import Flags, flag_names, parser_for

AnyFlags = TypeVar("AnyFlags", bound=Flags)


def parse(kind: type[AnyFlags], arguments: Sequence[str] | None, saved: dict[str, Any] | None = None) -> AnyFlags:
    """The flags, on top of any config file, and that on top of ``saved`` settings."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    parser = parser_for(kind)
    names = flag_names(kind)
    beneath = dict(saved or {})
    for path in parser.parse_args(arguments).get("config") or []:
        if (config := read_config(Path(str(path)))) is not None:
            beneath |= config[1]
    defaults = parser.get_defaults()
    for name in set(names) & set(beneath):
        defaults[name] = beneath[name]
    parsed = parser.parse_args(arguments, namespace=defaults).as_dict()
    for name in names:
        if parsed[name] is None and parser.get_default(name) is not None:
            raise ValueError(f"the setting {name} is empty; give it a value, or leave it out")
    return kind(**{name: parsed[name] for name in names})
