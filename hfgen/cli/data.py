"""`hfgen data inspect` and `hfgen data pack`"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hfgen.cli.options import add_overwrite
from hfgen.errors import UserError
from hfgen.registry import DATA_KINDS

if TYPE_CHECKING:
    from hfgen.data.opening import Kind
    from hfgen.data.scan import Scan


_MOST_CLASSES = 100


def add_parser(commands: Any) -> None:
    group = commands.add_parser("data", help="inspect or pack a dataset").add_subparsers(required=True)
    inspect = group.add_parser("inspect", help="show what training will see, and name every broken file")
    pack = group.add_parser("pack", help="decode once, to parquet shards or to a .npz file; with data.vae, to latents")
    for parser, run in ((inspect, run_inspect), (pack, run_pack)):
        parser.add_argument("source", metavar="SOURCE", help="anything that data.source takes")
        if parser is pack:
            parser.add_argument("out", metavar="OUT", type=Path, help="a new folder, or a new file ending in .npz")
        parser.add_argument("settings", nargs="*", default=[], metavar="data.key=value", help="as for training")
        parser.add_argument("--kind", choices=["images", *DATA_KINDS], help="(default: told from the source)")
        parser.set_defaults(run=run)
    add_overwrite(pack, "an earlier pack, or another .npz file")
    add_overwrite(inspect, "another file with the contact sheet")
    inspect.add_argument("--sheet", metavar="FILE.png", type=Path, help="write a contact sheet, a row for each class")
    inspect.add_argument("--json", action="store_true", help="print one JSON object")
    inspect.add_argument("--all", action="store_true", help="read every sample, even of a large Hub dataset")


def run_inspect(options: argparse.Namespace) -> None:
    from hfgen.config.conditions import MAX_CAPTION
    from hfgen.data.report import contact_sheet, found, inspect
    from hfgen.outputs import Outputs

    sheet = options.sheet and options.sheet.expanduser()
    if sheet and sheet.suffix.lower() != ".png":
        raise UserError(f"A contact sheet is a PNG file. End {sheet.name} in .png.")
    outputs = sheet and Outputs.beside([sheet], "contact sheet", options.overwrite)
    scan, kind = _scan(options)
    if outputs:
        with outputs.writing(sheet.name) as draft:
            contact_sheet(scan.dataset).save(draft, "png")
    report = inspect(scan, options.all)
    if options.json:
        print(json.dumps(report))
        return
    print(f"count       {'' if report['exact'] else 'about '}{report['count']:,}")
    print(f"shape       {'×'.join(map(str, report['shape']))}{'' if kind else ' (channels × height × width)'}")
    for name, fact in (found(scan.dataset, report["class_counts"], _MOST_CLASSES) | scan.dataset.facts()).items():
        print(f"{name:<11} {', '.join(map(str, fact)) if isinstance(fact, list) else fact}")
    if report["captions_missing"] or report["captions_cut"]:
        cut = f"{report['captions_cut']:,} cut to {MAX_CAPTION:,} characters"
        print(f"captions    {report['captions_missing']:,} missing, {cut}")
    if report["validation"]:
        print(f"validation  {report['validation']:,}")
    print(f"skipped     {len(report['skipped']):,}{'' if report['read_all'] else ' so far; --all reads everything'}")
    for entry in report["skipped"]:
        print(f"  {entry['file']}: {entry['reason']}")


def run_pack(options: argparse.Namespace) -> None:
    from hfgen.data.report import found
    from hfgen.files import replacing
    from hfgen.outputs import require_new
    from hfgen.runtime.hardware import inference_world
    from hfgen.training.latents import pack_source

    require_new(out := options.out.expanduser().resolve(), options.overwrite)
    for other in (path for path in out.glob("*") if not path.match("train-[0-9]*.parquet")):
        raise UserError(f"{out} holds {other.name}, which is no part of a pack. Choose another name.")
    if out == Path(options.source).expanduser().resolve():
        raise UserError(f"{out} is the source. Choose another name.")
    scan, kind = _scan(options)
    for name, text in found(scan.dataset, None).items():
        if name in ("split", "left out") or (name == "values" and scan.dataset.settings.value_range):
            print(f"{name}: {text}", file=sys.stderr)
    with replacing(out) as draft, tempfile.TemporaryDirectory(dir=out.parent, prefix=".") as scratch:
        packed = Path(scratch, out.name)  # its suffix tells the format
        kind.pack(scan, packed) if kind else pack_source(scan, packed, inference_world().device)
        packed.replace(draft)
    for entry in scan.broken.values():
        print(f"warning: Skipped {entry.name}: {entry.reason}.", file=sys.stderr)
    print(f"{options.out}: {scan.count:,} {scan.dataset.noun}")


def _scan(options: argparse.Namespace) -> "tuple[Scan, Kind | None]":
    from hfgen.config.settings import DataSettings
    from hfgen.config.text import parse_overrides
    from hfgen.data.conditions import with_conditions
    from hfgen.data.opening import data_settings, find_kind, open_dataset
    from hfgen.data.scan import Scan

    stated = parse_overrides(options.settings) | {"data.source": options.source}
    kind = find_kind(stated, options.kind)
    settings = data_settings(kind.settings if kind else DataSettings, stated)
    dataset = kind.open(settings) if kind else with_conditions(open_dataset(settings))
    for note in dataset.source.notes:
        print(note, file=sys.stderr)
    return Scan(dataset), kind
