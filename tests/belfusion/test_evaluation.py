import json

import numpy as np
import pytest
import torch

import hfgen
from hfgen.belfusion.metrics import METRICS, Scorer
from hfgen.cli import main
from hfgen.errors import UserError
from hfgen.runtime.world import World
from support import forks
from support.data import shared_data
from support.motion import motion, random_pipeline, reference, save, walk


def test_the_scorer_gives_the_references_scores_for_the_model_and_the_baseline():
    values = reference()
    windows = np.pad(np.concatenate([values["observed"], values["target"]], axis=1), [(0, 0), (0, 0), (1, 0), (0, 0)])
    dataset = motion(save("a.npz", windows, labels=values["classes"], up_axis="y"), observed_frames=5, future_frames=20)
    scorer = Scorer(dataset, METRICS, None, World())
    scores = scorer.run(lambda observed, rows: torch.from_numpy(values["predictions"][rows]), batch_size=5)
    shared = scores.keys() & values.keys()
    assert len(shared) == 11 + 7
    assert {name: scores[name] for name in shared} == pytest.approx(
        {name: float(values[name]) for name in shared}, rel=1e-5
    )


def test_the_baseline_on_the_cmu_test_split_is_the_published_one(capsys):
    source = shared_data("cmu_mocap/cmu_mocap_30fps.npz")
    random_pipeline(15, 60).save_pretrained("model")
    main(["eval", "model", "--data", str(source), "--num", "2", "--json"])
    report = json.loads(capsys.readouterr().out)
    expected = {"ade": 0.8064, "fde": 0.8892, "mmade": 0.8436, "mmfde": 0.8937, "apde": 6.395, "cmd": 19.53}
    assert {name: report[f"zero_velocity_{name}"] for name in expected} == pytest.approx(expected, rel=1.5e-4)
    assert (report["reference_count"], report["stride"]) == (212, 15)


def scores(pipe, **options):
    source = save("a.npz", np.stack([walk(0, 40), walk(1, 40)]))
    return hfgen.evaluate(pipe, source, num=3, **options)


def test_scores_do_not_depend_on_the_batch_size_or_the_processes():
    (pipe := random_pipeline()).save_pretrained("model")
    whole = scores(pipe).scores
    assert whole.keys() == {prefix + name for name in METRICS for prefix in ("", "zero_velocity_")}
    assert scores(pipe, batch_size=3).scores == pytest.approx(whole, rel=1e-4, abs=1e-6)
    command = ["hfgen", "eval", "model", "--data", "a.npz", "--num", "3", "--json"]
    report = json.loads(next(line for line in forks.run(2, *command).splitlines() if line.startswith("{")))
    assert {name: report[name] for name in whole} == pytest.approx(whole, rel=1e-4, abs=1e-6)


def test_the_models_own_protocol_is_the_default():
    pipe = random_pipeline()
    assert scores(pipe).reference_count == 2 * 8
    pipe.register_to_config(evaluation={"eval.stride": 10, "eval.first_frame": 5})
    assert scores(pipe).reference_count == 2 * 3
    assert scores(pipe, overrides={"eval.stride": 1, "data.future_frames": 30}).reference_count == 2 * 2


def test_the_frechet_distance_is_in_the_features_that_are_named():
    (pipe := random_pipeline()).save_pretrained("other")

    def last_height(observed, futures):
        return observed[:, -1, 12:13, 1]

    own = scores(pipe, metrics="fd", features=last_height)
    assert (own.features, own.scores["zero_velocity_fd"]) == ("last_height", pytest.approx(0, abs=1e-9))
    codes = [scores(pipe, metrics="fd", features=name).scores for name in ("behaviour", "other", "kinetic")]
    assert codes[0] == pytest.approx(codes[1])
    assert codes[0] != pytest.approx(codes[2])
    with pytest.raises(UserError, match="should be kinetic, behaviour or a motion model"):
        scores(pipe, features="inception")


def test_options_of_images_are_refused():
    with pytest.raises(UserError, match="Unknown metric kid"):
        scores(random_pipeline(), metrics="kid")
    with pytest.raises(UserError, match="without guidance_scale"):
        scores(random_pipeline(), guidance_scale=2)
