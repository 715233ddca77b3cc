"""`hfgen check`"""

import argparse
import json
import sys
from typing import Any

from hfgen.registry import METHODS, check_name


def add_parser(commands: Any) -> None:
    description = (
        "Run each method's fast path against its plain one on this machine, and print their agreement, speed and "
        "memory. It needs no network, and takes under 5 minutes on a GPU. The exit status is 1 if a case fails."
    )
    parser = commands.add_parser("check", help="try the fast path on this machine", description=description)
    parser.add_argument("--methods", nargs="+", default=list(METHODS), help="such as edm,flow (default: all)")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    from hfgen.check.report import HEADER, Case, Machine
    from hfgen.check.supervisor import check

    names = [name.strip().lower() for name in ",".join(options.methods).split(",") if name.strip()]
    methods = [check_name(name) for name in dict.fromkeys(names or METHODS)]

    def show(found: Machine | Case) -> None:
        text = f"{found.lines()}\n{HEADER}" if isinstance(found, Machine) else found.row()
        print(text, file=sys.stderr if options.json else sys.stdout, flush=True)

    report = check(methods, show)
    print(json.dumps(report.as_json()) if options.json else f"\n{report.verdict()}")
    if not report.ok:
        sys.exit(1)
