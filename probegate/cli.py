"""The `probegate` command."""

import argparse
from collections.abc import Sequence
from importlib.metadata import version


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="probegate", description="Studies are run by pytest: pytest path/to/x.study.toml"
    )
    parser.add_argument("--version", action="version", version=version("pytest-probegate"))
    parser.parse_args(arguments)
    parser.print_help()
    return 0
