import shutil
from pathlib import Path

import numpy as np
import pytest

import hfgen
from hfgen.cli import main
from hfgen.registry import find_method
from hfgen.run_folder.folder import RunFolder
from hfgen.runtime.world import World
from hfgen.training.setup import Request
from support import runs
from support.data import dataset, encode, image, numbers, put, read_all, write_folder
from support.motion import save, walk

QUICK = {"run.dir": "run", "train.steps": 1, "train.batch_size": 8, "log.preview_every": 0, "log.trackers": []}
RELEASED = [7, 11, 14, 16, 20, 23, 27, 29]
"""The 8 of 30 images that 0.1.0 holds out."""


def held_out_on_resuming():
    request = Request.parse(find_method("edm"), "run/config.yaml", {"run.dir": "run"})
    return numbers(read_all(request.resume(RunFolder(Path("run")).read(), World()).dataset.validation)[0])


def forget_the_split():
    """Make run.json and config.yaml what 0.1.0 wrote."""
    folder = RunFolder(Path("run"))
    record, new = folder.read(), ("data.select_by", "data.validation_keys")
    old = {name: {k: v for k, v in getattr(record, name).items() if k not in new} for name in ("settings", "requested")}
    folder.write(record._replace(**old))


def scores_of(images, **options):
    np.savez("expected.npz", images=np.stack([image(number) for number in images]))
    return hfgen.evaluate("run", "expected.npz", "fd", "pixels", num=8, **options).scores


def test_a_resumed_run_and_its_scores_keep_the_held_out_images_when_others_are_added(capsys):
    runs.train(data__source=str(write_folder("data", 60)), data__validation=12, data__conditional=False)
    before = held_out_on_resuming()
    for number in range(100, 130):
        put(f"data/ant/0-{number}.png", encode(image(number)))
    after = held_out_on_resuming()
    assert len(before) == 12 and [number for number in after if number < 100] == before

    models = ("run", "run/checkpoints/step-00000004", hfgen.AutoPipeline.from_pretrained("run/pipeline"))
    for model, source in zip(models, ("data", shutil.copytree("data", "copy"), "./data"), strict=True):
        result = hfgen.evaluate(model, source, "fd", "pixels", num=8)
        assert result.scores == pytest.approx(scores_of(after))
        assert result.report()["scored"] == f"the {len(after)} images that the run held out"
    assert hfgen.evaluate("run", write_folder("other", 20), "fd", "pixels", num=8).scored == "20 images"
    capsys.readouterr()
    main(["eval", "run", "--data", "data", "data.validation=null", "--features", "pixels", "--num", "8"])
    assert "90 images, the data that the run was trained on" in capsys.readouterr().out
    models[2].save_pretrained("saved")
    assert not any(str(Path.cwd()).encode() in file.read_bytes() for file in Path("saved").rglob("*.*"))


def test_a_run_of_the_last_release_keeps_the_split_that_it_had():
    write_folder("data", 30, lambda _: "")
    runs.train(data__source="data", data__validation=8, data__select_by="position")
    forget_the_split()
    assert held_out_on_resuming() == RELEASED != numbers(read_all(dataset("data", validation=8).validation)[0])
    assert hfgen.evaluate("run", "data", "fd", "pixels", num=8).scores == pytest.approx(scores_of(RELEASED))
    put("data/0.png", encode(image(99)))
    with pytest.raises(hfgen.HfgenError, match="Restore the data"):
        hfgen.evaluate("run", "data", "fd", "pixels", num=8)


def test_fields_are_scored_on_the_samples_that_the_run_held_out():
    fields = np.random.default_rng(0).standard_normal((2, 20, 8, 8)).astype(np.float32)
    np.savez("fields.npz", a=fields[0], u=fields[1])
    settings = {"data.source": "fields.npz", "data.validation": 4, "data.subset": None, "method.symmetries": []}
    hfgen.train("diffusionpde", runs.tiny_config("diffusionpde"), QUICK | settings)
    main(["data", "pack", "fields.npz", "trained.npz", "data.validation=4"])
    rest = ~np.isin(fields[0, :, 0, 0], np.load("trained.npz")["a"][..., 0, 0])
    np.savez("rest.npz", a=fields[0, rest], u=fields[1, rest])
    own, expected = (
        hfgen.evaluate("run", source, num=3, overrides={"eval.sampler": "gaussian"})
        for source in ("fields.npz", "rest.npz")
    )
    assert own.scores == expected.scores
    assert own.report()["scored"] == "the 4 samples that the run held out"


def test_motion_is_scored_on_the_subjects_that_the_run_held_out():
    for subject in range(1, 5):
        save(f"clips/{subject}_1.npz", walk(subject % 2, 40) * (1 + subject / 10))
    settings = {"data.source": "clips", "data.subjects": None, "data.validation": 0.25, "refinement.steps": 1}
    hfgen.train("belfusion", runs.tiny_config("belfusion"), QUICK | settings)
    subject = Path("run/log.txt").read_text().partition("Holding out the subjects ")[2][0]
    save("clips/0_1.npz", walk(0, 200))
    own = hfgen.evaluate("run", "clips", "ade", num=2)
    assert own.scores == hfgen.evaluate("run", "clips", "ade", num=2, overrides={"data.subjects": subject}).scores
    assert own.report()["scored"] == f"the {own.reference_count} windows that the run held out"
