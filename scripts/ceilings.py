#!/usr/bin/env python3
"""Measures the most that the real router, and the real gateway, can carry. Each takes about a minute.

.venv/bin/python scripts/ceilings.py router
.venv/bin/python scripts/ceilings.py gateway
"""

import argparse
import sys

from ceilings_rig import gateway, router
from launch import ServerError

from greenroom.cli.flags import integer, seconds
from greenroom.spec.errors import SetupError


def print_table(title: str, rows: list[dict[str, object]]) -> None:
    print(f"{title}\n\n| {' | '.join(rows[0])} |\n{'|--:' * len(rows[0])}|")
    for row in rows:
        cells = (f"{cell:,.0f}" if isinstance(cell, float) else str(cell) for cell in row.values())
        print(f"| {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parts = parser.add_subparsers(dest="part", required=True)
    add = (of_router := parts.add_parser("router")).add_argument
    add("--engines", type=integer(2, 4096), nargs="+", default=[2, 64, 1024], metavar="N")
    add = (of_gateway := parts.add_parser("gateway")).add_argument
    add("--gateways", type=integer(1, 16), nargs="+", default=[1, 2], metavar="N")
    for part, default in ((of_router, 2.0), (of_gateway, 8.0)):
        part.add_argument(
            "--seconds", type=seconds, default=default, help="for each figure (default: %(default)s)"
        )
    args = parser.parse_args()
    try:
        if args.part == "router":
            print_table(router.TITLE, router.measure(args.engines, args.seconds))
        else:
            print_table(gateway.TITLE, gateway.measure(args.gateways, args.seconds))
    except (SetupError, ServerError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
