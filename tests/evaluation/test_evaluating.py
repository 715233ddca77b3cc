import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import constants
from PIL import Image

import hfgen
from hfgen import AutoPipeline, HfgenError
from hfgen.cli import main
from hfgen.data.storage.files import LocalFile
from hfgen.evaluation.evaluator import Evaluator, Result
from hfgen.runtime.randomness import numbered_generators
from support import forks, runs
from support.data import encode, image, put, write_folder, write_parquet
from support.runs import metrics, train

ALL = "fd,kid,precision,recall,density,coverage,memorization"
SCORING = {"eval__features": "pixels", "eval__samples": 16, "data__subset": 100}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return str(train(run__dir=str(tmp_path_factory.mktemp("model"))))


class Counting(hfgen.FeatureNetwork):
    name, version, seen = "counting", "1", 0

    def forward(self, images):
        self.seen += len(images)
        return hfgen.Features(images.flatten(1)[:, :6].float())


def evaluate(capsys, *arguments):
    main(["eval", *map(str, arguments), "--features", "pixels", "--json"])
    return json.loads(capsys.readouterr().out)


def test_the_data_scores_perfectly_against_itself_and_counts_as_copied(capsys):
    report = evaluate(capsys, write_folder("data", 90), "--data", write_parquet("shards", [90]), "--metrics", ALL)
    assert report["fd"] < 1e-4
    assert [report[key] for key in ("precision", "recall", "coverage", "memorization", "count")] == [1, 1, 1, 1, 90]
    assert not report["comparable"] and "90 samples" in report["note"] and "pixels" in report["note"]
    pairs = np.asarray(Image.open("neighbours.png"))
    assert np.array_equal(pairs[:, :56], pairs[:, 56:112]) and not np.array_equal(pairs[:, :56], pairs[:, 112:168])


def test_the_share_of_copies_and_a_known_shift(capsys):
    np.savez("real.npz", images=(real := np.stack([image(n) // 2 for n in range(40)])))
    np.savez("mixed.npz", images=np.stack([image(n) // 2 for n in range(30, 70)]))
    np.savez("brighter.npz", images=real + 51)
    assert evaluate(capsys, "mixed.npz", "--data", "real.npz", "--metrics", "memorization")["memorization"] == 0.25
    assert evaluate(capsys, "brighter.npz", "--data", "real.npz")["fd"] == pytest.approx(64 * 0.2**2, rel=1e-3)


def test_only_full_counts_in_standard_features_compare_with_papers():
    assert Result({}, 50_000, 50_000, "inception", None).report()["comparable"]
    assert not Result({}, 50_000, 8, "inception", None).report()["comparable"]
    assert "49,999 samples" in Result({}, 49_999, 50_000, "facebook/dinov2-large", None).caveat


def test_a_model_scores_as_its_saved_samples_do(model, capsys, monkeypatch):
    monkeypatch.setattr(Evaluator, "_classes", lambda self, classes, count: list(range(len(classes))))
    against = ["--data", "builtin:fashion", "--metrics", "fd", "kid", "data.subset=200"]
    direct = evaluate(capsys, model, "--num", 30, "--seed", 3, *against)
    for out in ("samples", "samples.npz"):
        main(["sample", model, "--out", out, "--num", "30", "--seed", "3"])
        capsys.readouterr()
        stored = evaluate(capsys, out, *against)
        assert (stored["count"], stored["reference_count"]) == (30, 200)
        assert (stored["fd"], stored["kid"]) == pytest.approx((direct["fd"], direct["kid"]), rel=0.05)


def test_classes_are_generated_in_the_datas_proportions():
    train(data__source=str(write_folder("data", 40, label=lambda number: "ab"[number < 10])))
    pipe, seen = AutoPipeline.from_pretrained("run"), []
    pipe.unet.register_forward_pre_hook(lambda _, __, keywords: seen.append(keywords["class_labels"]), with_kwargs=True)
    hfgen.evaluate(pipe, "data", "fd", "pixels", num=20, batch_size=20, num_inference_steps=1)
    assert seen[0].sum(0).tolist() == [15, 5]
    hfgen.evaluate(pipe, "data", "fd", "pixels", num=20, batch_size=20, overrides={"data.classes": "b,a"})
    assert seen[-1].sum(0).tolist() == [15, 5]


def test_a_number_means_the_same_class_in_python_and_in_commands():
    train(data__source=str(write_folder("data", 12, label=lambda number: str(1 + number % 3))))
    pipe, seen = AutoPipeline.from_pretrained("run"), []
    pipe.unet.register_forward_pre_hook(lambda _, __, keywords: seen.append(keywords["class_labels"]), with_kwargs=True)
    for labels in ([1, 3], ["1", "3"], torch.tensor([1, 3])):
        pipe(class_labels=labels)
        assert seen[-1].argmax(1).tolist() == [0, 2]
    with pytest.raises(HfgenError, match="by name: 1, 2"):
        pipe(class_labels=[0, 1, 2])
    pipe(batch_size=30, generator=torch.manual_seed(0))
    assert seen[-1].sum(0).all()
    hfgen.evaluate(pipe, "data", "fd", "pixels", num=9, batch_size=9)
    assert seen[-1].sum(0).tolist() == [3, 3, 3]
    for classes, expected in (("1", [0, 0, 0]), ("all", [0, 1, 2])):
        main(["sample", "run", "--out", f"{classes}.npz", "--num", "3", "--batch-size", "3", "--classes", classes])
        images = pipe(
            class_labels=torch.eye(3)[expected], generator=numbered_generators(range(3), 0), output_type="uint8"
        )
        assert np.array_equal(np.load(f"{classes}.npz")["images"], images.images)


def test_reference_features_are_cached_by_data_and_preprocessing():
    write_folder("data", 30)
    np.savez("samples.npz", images=np.stack([image(n) for n in range(100, 110)]))

    def extracted(**settings):
        result = hfgen.evaluate("samples.npz", "data", "fd", network := Counting(), overrides=settings)
        return network.seen - 10, result.scores["fd"]

    first = extracted()
    assert first[0] == 30 and extracted() == (0, first[1])
    assert extracted(**{"data.background": 0})[0] == 30
    assert extracted(**{"data.subset": 20})[0] == 20
    os.utime(put("data/ant/00000.png", encode(image(999))), (1, 1))
    assert extracted()[0] == 30


def test_the_cache_notices_files_that_have_become_readable(monkeypatch):
    np.savez("samples.npz", images=np.stack([image(n) for n in range(100, 110)]))
    write_folder("data", 30)

    def counts():
        result = hfgen.evaluate("samples.npz", "data", "fd", network := Counting())
        return result.reference_count, network.seen - 10

    with monkeypatch.context() as patch:
        opening = LocalFile.open
        patch.setattr(LocalFile, "open", lambda file: opening(replace(file, name=file.name.replace("00002", "gone"))))
        assert [counts(), counts()] == [(29, 29), (29, 0)]
    assert [counts(), counts()] == [(30, 30), (30, 0)]


def test_an_evaluation_without_labels_does_not_spoil_the_next():
    train(data__source=str(write_folder("data", 40, label=lambda number: "ab"[number < 4])))
    hfgen.evaluate("run", "data", "fd", "pixels", num=20, overrides={"data.conditional": False})
    cached = hfgen.evaluate("run", "data", "fd", "pixels", num=20).scores
    shutil.rmtree(Path(constants.HF_ASSETS_CACHE, "hfgen"))
    assert cached == hfgen.evaluate("run", "data", "fd", "pixels", num=20).scores


def test_moments_cover_all_of_a_dataset_too_large_to_keep(monkeypatch):
    np.savez("samples.npz", images=np.stack([image(n) for n in range(300, 320)]))
    whole = hfgen.evaluate("samples.npz", write_folder("data", 200), "fd,coverage", "pixels")
    monkeypatch.setattr("hfgen.evaluation.reference.KEPT_BYTES", 20 * 64 * 4)
    thinned = hfgen.evaluate("samples.npz", "data", "fd,coverage", "pixels")
    assert (thinned.reference_count, thinned.scores["fd"]) == (200, whole.scores["fd"])
    assert thinned.scores["coverage"] > whole.scores["coverage"]


def test_two_processes_score_and_sample_as_one_does(model, capsys):
    command = [model, "--data", write_folder("data", 150), "--metrics", ALL, "--num", 22, "--batch-size", 4]
    shared = forks.run(2, "hfgen", "eval", *command, "--features", "pixels", "--json")
    (report,) = (json.loads(line) for line in shared.splitlines() if line.startswith("{"))
    shutil.rmtree(Path(constants.HF_ASSETS_CACHE, "hfgen"))  # so that one process takes the data's features anew
    alone = evaluate(capsys, *command)
    for key in (*ALL.split(","), "count", "reference_count"):
        assert report[key] == pytest.approx(alone[key], rel=1e-4)

    command = ["sample", model, "--num", "9", "--batch-size", "4", "--out"]
    forks.run(2, "hfgen", *command, "two.npz")
    main([*command, "one.npz"])
    assert all(np.array_equal(np.load("one.npz")[key], np.load("two.npz")[key]) for key in ("images", "labels"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metrics": "fid"}, "Did you mean fd"),
        ({"metrics": "is"}, "needs a classifier"),
        ({"features": "nobody/nothing"}, "Cannot find the feature network"),
        ({"num": 4}, "at least 8 samples"),
        ({"overrides": {"data.resolution": 16}}, "read at that size"),
    ],
)
def test_what_cannot_be_scored_is_refused(model, hub, options, message):
    with pytest.raises(HfgenError, match=message):
        hfgen.evaluate(model, write_folder("data", 9), **{"features": "pixels"} | options)


def test_evaluating_never_changes_the_run_and_is_logged_with_its_step():
    noisy = {"model__dropout": 0.2, "method__augment": 0.3, "train__steps": 5, "log__every": 4, **SCORING}
    train(run__dir="plain", **noisy)
    train(eval__every=2, eval__metrics=["kid", "memorization"], **noisy)
    runs.assert_identical("run", "plain")
    assert [(row["step"], "eval/kid" in row) for row in metrics()] == [(2, True), (4, True), (5, True)]
    assert len(list(Path("run/previews/neighbours").iterdir())) == 3
    assert Path("run/log.txt").read_text().count("do not compare with papers") == 1


def test_the_best_model_is_kept_and_patience_survives_a_resume(monkeypatch):
    scores = [0.2, 0.5, 0.4, 0.5, 0.3, 0.9]
    monkeypatch.setattr(Evaluator, "score_model", lambda *_: Result({"recall": scores.pop(0)}, 16, 9, "pixels", None))
    settings = {"eval__every": 2, "eval__metrics": "recall", "eval__patience": 3, **SCORING}
    for steps in (6, 40, 50):
        train(train__steps=steps, checkpoint__every=2, checkpoint__keep=0, **settings)
    assert (runs.checkpoint_steps()[-1], scores) == (10, [0.9])
    best = AutoPipeline.from_pretrained("run/best").unet.head.weight
    assert torch.equal(best, runs.state(step=4)["average/unet.head.weight"])


def test_two_processes_evaluate_during_a_run_on_held_out_data():
    settings = {"eval__every": 2, "data__validation": 20, "optim__eps": 1e-2, **SCORING}
    train(run__dir="one", **settings)
    forks.run(2, runs.SCRIPT, *runs.arguments(**settings))
    assert metrics()[-1]["eval/fd"] == pytest.approx(metrics("one")[-1]["eval/fd"], rel=0.01)
    held_out = {"data.validation": 20, "data.subset": 100}
    result = hfgen.evaluate("one", "builtin:fashion", "fd", "pixels", num=16, overrides=held_out)
    assert (result.reference_count, result.scores["fd"]) == (20, pytest.approx(metrics("one")[-1]["eval/fd"], rel=0.01))
