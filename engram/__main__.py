"""Check this machine's kernels, build kernels ahead of time, or size a table."""

import argparse
import sys
from pathlib import Path

from engram.commands import build, check, size
from engram.commands.configuration import add_options, read_sizes
from engram.kernels.backends import devices
from engram.kernels.backends.interface import KernelUnavailableError


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="engram", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    checking = commands.add_parser("check", help="report the set-up, and try every kernel and whole steps")
    checking.add_argument("--device", help="default: the accelerator if there is one, else the CPU")
    checking.add_argument("--speed", action="store_true", help="also time each kernel against memory bandwidth")
    add_options(checking, hidden_size=1000)
    building = commands.add_parser("build", help="fill the kernel cache, as far as this machine's tools allow")
    building.add_argument("--target", required=True, choices=devices.TARGETS)
    building.add_argument("--source-dir", type=Path, help="also write the generated source here")
    add_options(building, hidden_size=None)
    size.add_options(commands.add_parser("size", help="count a text's n-grams, and suggest a size for the table"))
    args = parser.parse_args(arguments)
    try:
        if args.command == "check":
            return 0 if check.run(read_sizes(args), args.device, args.speed) else 1
        if args.command == "build":
            build.run(read_sizes(args), args.target, args.source_dir)
        else:
            size.run(args)
    except (ValueError, OSError) as error:
        commands.choices[args.command].error(str(error))
    except KernelUnavailableError as error:
        print(f"FAILED: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
