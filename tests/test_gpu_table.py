import runpy
import shlex
from pathlib import Path

from support import runs

TABLE = runpy.run_path(str(runs.ROOT / "benchmarks/gpu_table.py"))
PAGE = """## On a GPU

| What | Command | Target | Result |
|---|---|---|---|
| Done | `python -c "print('again')"` | | 7 (another GPU) |
| Broken | `python -c "raise SystemExit('no luck')"` | 1 | Not measured |
| Later | `python -c "import sys; print('noise'); print(open(sys.argv[1]).read().count('no' + ' luck'))" {page}` | | Not measured |

## On a CPU

| Other | `python -c "print(1)"` | | Not measured |
"""  # noqa: E501


def results(page):
    return [row["result"] for row in map(TABLE["ROW"].fullmatch, page.read_text().splitlines()) if row]


def test_rows_are_written_as_they_finish_and_a_failure_does_not_stop_the_rest():
    (page := Path("page.md").resolve()).write_text(PAGE.format(page=page))
    TABLE["fill"](page, "a GPU", minutes=0)
    assert page.read_text() == PAGE.format(page=page)
    TABLE["fill"](page, "a GPU")
    assert results(page) == ["7 (another GPU)", "Failed: no luck (a GPU)", "2 (a GPU)", "Not measured"]


def test_every_row_of_the_manuals_table_has_a_command_that_it_can_run():
    section = (runs.ROOT / "docs/performance.md").read_text().partition(TABLE["HEADING"])[2].split("\n\n")
    rows = next(block for block in section if block.startswith("|")).splitlines()[2:]
    commands = [shlex.split(TABLE["ROW"].fullmatch(row)["arguments"]) for row in rows]
    assert commands[0] == ["-m", "hfgen", "check"] and all((runs.ROOT / words[0]).is_file() for words in commands[1:])
