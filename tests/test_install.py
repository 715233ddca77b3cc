"""The package as users install it. Only hfgen itself is installed anew; its dependencies are this environment's."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from hfgen.cli import main
from support import runs

PIP = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation", "--target", "site"]


def source_copy():
    left_out = shutil.ignore_patterns(".*", "runs", "tests", "build", "dist", "*.egg-info", "__pycache__")
    return shutil.copytree(runs.ROOT, Path("source").resolve(), ignore=left_out)


def wheel():
    runs.run([sys.executable, "-m", "build", "--no-isolation", "--outdir", "dist", source_copy()])  # through an sdist
    return next(Path("dist").glob("*.whl"))


def git_url():
    git = ["git", "-C", source := source_copy(), "-c", "user.name=test", "-c", "user.email=test@example.com"]
    shutil.copy(runs.ROOT / ".gitignore", source)
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "all"]):
        runs.run([*git, *command])
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("distribution", [wheel, git_url])
def test_an_installed_package_trains_outside_the_checkout(distribution):
    runs.run([*PIP, distribution()])
    shutil.rmtree("source")
    site = {"PYTHONPATH": str(Path("site").resolve())}
    where = "import hfgen.config.text as text; print(text.find_config('cifar10', 'edm'))"
    assert runs.run([sys.executable, "-c", where], **site).stdout.startswith(site["PYTHONPATH"])
    assert Path("site/hfgen/data/builtin/fashion-license.txt").exists()
    runs.run(["site/bin/hfgen", "train", "edm", *runs.arguments()], **site)
    main(["sample", "run", "--out", "samples.npz", "--num", "3"])
    samples = np.load("samples.npz")
    assert samples["images"].shape == (3, 8, 8, 1) and samples["labels"].tolist() == [0, 1, 2]


def test_it_imports_beside_a_transformers_that_rejects_the_hub_client():
    Path("old/transformers-4.0.dist-info").mkdir(parents=True)
    metadata = "Metadata-Version: 2.1\nName: transformers\nVersion: 4.0\nRequires-Dist: huggingface-hub<1.0\n"
    Path("old/transformers-4.0.dist-info/METADATA").write_text(metadata)
    Path("old/transformers.py").write_text("raise ImportError('huggingface-hub<1.0 is required')")
    code = "import hfgen; print(hfgen.EDMPipeline.__name__); hfgen.TextEncoder('any/model')"
    result = runs.run([sys.executable, "-c", code], check=False, PYTHONPATH=f"{Path('old').resolve()}:{runs.ROOT}")
    assert result.stdout == "EDMPipeline\n" and "`pip install -U transformers`" in result.stderr
