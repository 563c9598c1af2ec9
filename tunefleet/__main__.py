"""The `tunefleet` command, and `python -m tunefleet`."""

import gc


def main() -> None:
    # Collections while importing find nothing, and take a fifth of a short command's time.
    gc.disable()
    from tunefleet.cli import main as cli

    gc.freeze()
    gc.enable()
    cli.main()


if __name__ == "__main__":
    main()
