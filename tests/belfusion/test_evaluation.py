import json

import numpy as np
import pytest
import torch

import hfgen
from hfgen.belfusion.metrics import METRICS, TRAVEL_METRICS, Scorer
from hfgen.belfusion.pipeline import MotionOutput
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
    futures = torch.from_numpy(values["predictions"])
    scores = scorer.run(lambda observed, rows: MotionOutput(futures[rows], 0 * futures[rows, :, :, 0]), batch_size=5)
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
    paired = set(METRICS) - {"bone_stretch", *TRAVEL_METRICS}
    assert whole.keys() == {"bone_stretch", *paired, *(f"zero_velocity_{name}" for name in paired)}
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


def test_travel_is_scored_beside_constant_velocity_and_the_real_feet():
    """The figure glides at 0.3 m/s and stops as the future starts. The prediction glides on at half that speed."""
    path = 0.01 * np.minimum(np.arange(10), 3)[:, None, None] * np.array([1, 0, 0])
    dataset = motion(save("a.npz", walk(0, 1) + path), observed_frames=4, future_frames=6)

    def predict(observed, rows):
        poses = 1.02 * (observed[:, None, -1:, 1:] - observed[:, None, -1:, :1]).expand(-1, -1, 6, -1, -1)
        return MotionOutput(poses, 0.005 * torch.arange(1, 7)[None, None, :, None] * torch.tensor([1, 0, 0]))

    found = Scorer(dataset, ["bone_stretch", *TRAVEL_METRICS], None, World()).run(predict, 1)
    expected = {"bone_stretch": 2, "root_ade": 0.0175, "root_fde": 0.03, "foot_slide": 0.15, "real_foot_slide": 0}
    expected |= {"constant_velocity_root_ade": 0.035, "constant_velocity_root_fde": 0.06}
    assert found == pytest.approx(expected, abs=1e-4)


def test_a_recipe_may_keep_the_papers_protocol_for_a_rigid_model():
    pipe = random_pipeline()
    raw = scores(pipe, metrics="ade,bone_stretch").scores
    pipe.register_to_config(rigid=True)
    assert scores(pipe, metrics="bone_stretch").scores["bone_stretch"] < 1e-3 < 1 < raw["bone_stretch"]
    pipe.register_to_config(evaluation={"eval.rigid": False})
    assert scores(pipe, metrics="ade,bone_stretch").scores == raw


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
