import json
import runpy
from pathlib import Path

from support import runs

TABLE = runpy.run_path(str(runs.ROOT / "benchmarks/gpu_table.py"))


def test_results_are_saved_as_they_arrive_and_a_failure_does_not_stop_the_rest():
    path = Path("results.json").resolve()
    done, broken = '-c "print(1)"', "-c \"raise SystemExit('no luck')\""
    later = f"-c \"import json, sys; print('noise'); print(len(json.load(open(sys.argv[1]))))\" {path}"
    path.write_text(json.dumps({done: "7"}))
    assert TABLE["fill"]([done, broken, later], path, minutes=0) == {done: "7"}
    expected = {done: "7", broken: "Failed: no luck", later: "2"}
    assert TABLE["fill"]([done, broken, later], path) == json.loads(path.read_text()) == expected


def test_every_command_names_a_benchmark():
    check, *others = TABLE["TARGETS"]
    assert check == "-m hfgen check" and all((runs.ROOT / command.split()[0]).is_file() for command in others)
