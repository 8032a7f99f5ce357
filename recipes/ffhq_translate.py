"""Train a residual translator between two sets of rows or pictures, and compare it with simpler maps."""

from collections.abc import Sequence

from sw_lightning.recipes import _flags as flags


def main(arguments: Sequence[str] | None = None) -> None:
    flags.answer_help(flags.Translate, arguments)
    from sw_lightning.recipes._network_task import train_network  # it imports torch, which the help does not need

    train_network(flags.Translate, arguments)


if __name__ == "__main__":
    main()
