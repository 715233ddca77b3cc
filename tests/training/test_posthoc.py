import json
from pathlib import Path

import numpy as np
import pytest
import torch

import hfgen
from hfgen import AutoPipeline
from hfgen.cli import main
from hfgen.training.ema import power_decay, power_exponent
from hfgen.training.posthoc import Profile, Snapshots, posthoc_weights
from support import reference, runs
from support.data import write_folder
from support.runs import state, train

TRACKING = {"ema__snapshot_stds": [0.05, 0.1], "ema__std": 0.075, "optim__lr": 5e-3, "train__steps": 200}
TRACKING |= {"model__channel_mult": [1], "model__num_blocks": 0, "log__every": 0}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return str(train(run__dir=str(tmp_path_factory.mktemp("run")), checkpoint__every=100, **TRACKING))


def weights(model):
    return torch.cat([p.flatten() for p in AutoPipeline.from_pretrained(model).unet.parameters()])


def test_exponents_and_decays_match_the_reference():
    facts = reference.FACTS["power_ema"]
    assert list(map(power_exponent, facts["sigma_rel"])) == pytest.approx(facts["gamma"])
    decays = [power_decay(0.05, seen // 2048) for seen in facts["beta"]["images_seen_after_step"]]
    assert decays == pytest.approx(facts["beta"]["value"])


def test_weights_match_the_reference():
    facts = reference.FACTS["posthoc_ema"]
    saved = list(map(Profile, facts["snapshot_images"], facts["snapshot_sigma_rel"]))
    ours = [posthoc_weights(saved, Profile(facts["target_images"], std)) for std in facts["target_sigma_rel"]]
    np.testing.assert_allclose(ours, facts["weights"], atol=1e-8)


def test_a_posthoc_average_matches_one_tracked_directly(run):
    assert len(Snapshots(Path(run, "ema")).paths()) == 2 * 20
    main(["ema", run, "--std", "0.075", "--out", "rebuilt"])
    tracked, nearest_saved = weights(run), weights(f"{run}/ema/step-00000200-std-0.1.safetensors")
    assert (weights("rebuilt") - tracked).norm() < 0.02 * (nearest_saved - tracked).norm()
    assert "post-hoc average of relative width 0.075" in Path("rebuilt/README.md").read_text()

    main(["ema", run, "--std", "0.075", "--step", "100", "--out", "earlier"])
    checkpoint = weights(f"{run}/checkpoints/step-00000100")
    assert (weights("earlier") - checkpoint).norm() < 0.01 * (tracked - checkpoint).norm()


def test_a_sweep_keeps_the_best_length(run, capsys):
    scoring = ["--data", "builtin:fashion", "--features", "pixels", "--num", "64", "data.subset=200"]
    main(["ema", run, "--std", "0.28,0.03", "--out", "best", "--json", *scoring])
    report = json.loads(capsys.readouterr().out)
    scores = {row["std"]: row["fd"] for row in report["results"]}
    assert list(scores) == [0.28, 0.03] and report["best"] == min(scores, key=scores.get)
    again = hfgen.evaluate("best", "builtin:fashion", "fd", "pixels", num=64, overrides={"data.subset": 200})
    assert again.scores["fd"] == pytest.approx(scores[report["best"]])


def test_an_earlier_checkpoint_is_a_model_and_a_guide(run):
    early = f"{run}/checkpoints/step-00000100"
    assert torch.equal(
        AutoPipeline.from_pretrained(early).unet.head.weight, state(run, 100)["average/unet.head.weight"]
    )
    main(["sample", early, "--out", "early.npz"])
    main(["sample", run, "--out", "guided.npz", "--guide", early, "--guidance", "0", "--guidance-interval", "0,inf"])
    assert np.array_equal(np.load("early.npz")["images"], np.load("guided.npz")["images"])


def test_tracked_averages_resume_and_snapshots_outlive_their_checkpoints():
    settings = {"ema__snapshot_stds": [0.05, 0.1], "ema__snapshot_every": 2, "checkpoint__keep": 1}
    train(run__dir="unbroken", train__steps=6, **settings)
    train(train__steps=3, **settings)
    Snapshots(Path("run/ema")).save(Profile(5, 0.1), {})  # left by a run that was killed before its next checkpoint
    train(train__steps=6, **settings)
    runs.assert_identical("run", "unbroken")
    assert "average-0.05/unet.head.weight" in state()
    assert [profile.step for profile in Snapshots(Path("run/ema")).paths()] == [2, 2, 3, 3, 4, 4, 6, 6]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("RUN --std 0.5 --out out", "between 0.001 and 0.2886"),
        ("RUN --std 0.1 --step 7 --out out", "no snapshot at step 7"),
        ("RUN --std 0.1 0.2 --out out", "--data to score several"),
        ("RUN --std 0.1 --out data", "already exists"),
        ("data --std 0.1 --out out", "ema.snapshot_stds"),
    ],
)
def test_mistakes_are_named(run, capsys, options, message):
    write_folder("data", 1)
    with pytest.raises(SystemExit, match="2"):
        main(["ema", *(run if word == "RUN" else word for word in options.split())])
    assert message in capsys.readouterr().err
