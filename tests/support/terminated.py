"""Run the script that the arguments name, and send it SIGTERM during the third step of its last stage."""

import os
import runpy
import signal
import sys

from hfgen.registry import METHODS
from hfgen.training.trainer import Trainer

step = Trainer.step


def step_and_signal(trainer, share, progress):
    if progress.step == 2 and trainer.method.name in METHODS:
        os.kill(os.getpid(), signal.SIGTERM)
    return step(trainer, share, progress)


Trainer.step = step_and_signal
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
