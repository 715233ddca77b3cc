"""What a command loads."""

import sys

from hfgen.registry import METHODS
from support import runs


def modules_after(*commands):
    script = f"import sys, hfgen.cli\nfor words in {commands}: hfgen.cli.main(words)\nprint(*sys.modules)"
    return set(runs.run([sys.executable, "-c", script]).stdout.splitlines()[-1].split())


def test_no_methods_help_loads_a_heavy_library():
    loaded = modules_after(*(["train", method, "--help"] for method in METHODS))
    assert "hfgen.belfusion.settings" in loaded
    assert not loaded & {"torch", "diffusers", "datasets", "pyarrow", "scipy"}


def test_training_edm_loads_no_other_family():
    loaded = modules_after(["train", "edm", *runs.arguments(train__steps=1, log__preview_every=1)])
    assert "hfgen.diffusion" in loaded
    assert not loaded & {f"hfgen.{family}" for family in ("belfusion", "diffusionpde", "stylegan2", "stylenerf")}
