"""Train a generator of rows or pictures, and compare it with simpler models."""

from collections.abc import Sequence

from sw_lightning.recipes import _flags as flags


def main(arguments: Sequence[str] | None = None) -> None:
    flags.answer_help(flags.Generate, arguments)
    from sw_lightning.recipes._network_task import train_network  # it imports torch, which the help does not need

    train_network(flags.Generate, arguments)


if __name__ == "__main__":
    main()
