"""`harness COMMAND`, the same as `python -m harness.COMMAND`."""

import argparse
import sys

from harness.commands import COMMANDS, run_command


def main() -> None:
    """Run the command that the first argument names."""
    parser = argparse.ArgumentParser("harness", epilog="`harness COMMAND --help` says more.")
    parser.add_argument("command", choices=COMMANDS)
    run_command(parser.parse_args(sys.argv[1:2]).command, sys.argv[2:])


if __name__ == "__main__":
    main()
