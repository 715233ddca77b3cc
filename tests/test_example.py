"""A method from outside the package gets the loop's services with no code of its own."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from diffusers import DDIMPipeline, DiffusionPipeline

import hfgen
from hfgen.cli import main
from support import forks, mean, runs

EXAMPLE = runs.ROOT / "examples/ddpm.py"
DDPM = runpy.run_path(str(EXAMPLE))["DDPM"]
SETTINGS = {"data.source": "builtin:fashion", "data.resolution": 8, "model.channels": 8, "optim.eps": 1e-3}
SETTINGS |= {"train.steps": 4, "train.batch_size": 8, "train.threads": 1, "log.preview_every": 0, "log.trackers": []}


def sample(pipe):
    return pipe(
        batch_size=2, num_inference_steps=3, generator=torch.Generator().manual_seed(0), output_type="np"
    ).images


def test_it_is_short_and_uses_only_the_public_names():
    source = EXAMPLE.read_text()
    assert len(source.splitlines()) <= 60 and "from hfgen" not in source and "import hfgen\n" in source


def test_it_resumes_exactly_and_agrees_across_processes():
    hfgen.train(DDPM, overrides=SETTINGS | {"run.dir": "whole"})
    for steps in (2, 4):
        hfgen.train(DDPM, overrides=SETTINGS | {"run.dir": "resumed", "train.steps": steps})
    runs.assert_identical("whole", "resumed")
    assert "processes   2" in forks.run(2, EXAMPLE, *runs.typed(SETTINGS), "run.dir=two")
    runs.assert_same_up_to_rounding("whole", "two")


def test_it_is_pushed_with_a_card_and_loads_with_hfgen_or_with_diffusers_alone(hub):
    hfgen.train(DDPM, overrides=SETTINGS | {"run.dir": "run", "hub.repo_id": "me/ddpm"})
    ours, stock = hfgen.AutoPipeline.from_pretrained("me/ddpm"), DiffusionPipeline.from_pretrained("me/ddpm")
    assert (
        type(stock) is DDIMPipeline and isinstance(ours, DDIMPipeline) and "ddpm on builtin:fashion" in ours.card.text
    )
    np.testing.assert_allclose(sample(stock), sample(ours), atol=1e-5)
    weight = runs.state()["average/unet.conv_out.weight"]
    assert torch.equal(stock.unet.conv_out.weight, weight)
    scores = [
        hfgen.evaluate(pipe, "builtin:fashion", "fd", "pixels", num=8, num_inference_steps=2) for pipe in (stock, ours)
    ]
    assert scores[0].scores == pytest.approx(scores[1].scores, rel=1e-3)
    main(["push", "run", "me/copy"])
    assert torch.equal(hfgen.AutoPipeline.from_pretrained("me/copy").unet.conv_out.weight, weight)


def test_it_is_previewed_sampled_scored_and_fine_tuned():
    hfgen.train(DDPM, overrides=SETTINGS | {"run.dir": "run", "log.preview_every": 4, "train.steps": 1})
    assert len(list(Path("run/previews").iterdir())) == 2
    main(["sample", "run", "--out", "samples.npz", "--num", "8", "--steps", "3"])
    by_model = hfgen.evaluate("run", "builtin:fashion", "fd", "pixels", num=8, num_inference_steps=3)
    assert hfgen.evaluate("samples.npz", "builtin:fashion", "fd", "pixels").scores == pytest.approx(by_model.scores)
    hfgen.train(
        DDPM, overrides=SETTINGS | {"run.dir": "tuned", "run.init_from": "run", "run.seed": 1, "optim.lr": 1e-9}
    )
    np.testing.assert_allclose(
        *(sample(hfgen.AutoPipeline.from_pretrained(run)) for run in ("run", "tuned")), atol=1e-4
    )


def test_its_script_has_help_and_names_mistakes(capsys):
    hfgen.train_script(DDPM, ["--help"])
    assert "model.channels=32\n      The U-Net's base width" in capsys.readouterr().out
    for arguments, message in (([], "Set data.source"), (["model.chanels=8"], "Did you mean model.channels?")):
        with pytest.raises(SystemExit, match="2"):
            hfgen.train_script(DDPM, arguments)
        assert message in capsys.readouterr().err


def test_a_scripts_own_pipeline_and_network_load_once_the_script_is_imported():
    np.save("grey.npy", np.full((8, 4, 4), 204, np.uint8))
    settings = ["data.source=grey.npy", "train.batch_size=8", "train.steps=100", "optim.lr=0.05", "log.trackers=[]"]
    forks.run(1, mean.__file__, *settings, "run.dir=run")
    assert type(hfgen.AutoPipeline.from_pretrained("run")) is mean.FlowPipeline
    assert not Path("run/pipeline/pipeline.py").exists() and any(Path("run/previews").iterdir())
    main(["sample", "run", "--out", "samples.npz"])
    np.testing.assert_allclose(np.load("samples.npz")["images"], 204, atol=1)
    elsewhere = forks.Launch(1, "hfgen", "push", "run", "me/mean")
    assert elsewhere.wait() == [2] and "Import it first" in elsewhere.printed
