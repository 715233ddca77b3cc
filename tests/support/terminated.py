"""Run the script that the arguments name, and send it SIGTERM during the third step of its last stage."""

import os
import runpy
import signal
import sys

from hfgen.registry import METHODS
from hfgen.training.engine import Engine

step = Engine.step


def step_and_signal(engine, share, progress):
    if progress.step == 2 and engine.method.name in METHODS:
        os.kill(os.getpid(), signal.SIGTERM)
    return step(engine, share, progress)


Engine.step = step_and_signal
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
