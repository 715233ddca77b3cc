import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import hfgen
from hfgen.cli import main
from hfgen.config.schema import validate
from hfgen.config.text import find_config, read_config
from hfgen.data.dataset import DataInfo
from hfgen.stylenerf.method import StyleNeRF
from support import runs

QUIET = {"run.dir": "run", "train.batch_size": 4, "train.steps": 5, "train.threads": 1, "log.every": 1}
QUIET |= {"log.preview_every": 0, "log.trackers": []}


def train(**changes):
    settings = QUIET | {key.replace("__", "."): value for key, value in changes.items()}
    return hfgen.train("stylenerf", runs.ROOT / "tests/support/tiny/stylenerf.yaml", settings)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    options = {"method__camera_predictor": True, "method__data_cameras": True, "method__encoder": True}
    options |= {"model__fine_samples": 3, "log__preview_every": 5, "checkpoint__every": 1, "checkpoint__keep": 0}
    return train(run__dir=str(tmp_path_factory.mktemp("run")), **options)


@pytest.mark.parametrize(
    ("side", "changes", "counts"),
    [
        (256, {}, (5_264_749, 27_662_977, 17)),
        (512, {}, (5_411_840, 27_774_017, 19)),
        (1024, {}, (5_481_547, 27_801_889, 21)),
        (256, {"model.field_features": 64, "model.upsampler": "pixelshuffle"}, (5_204_269, 27_662_977, 17)),
    ],
)
def test_presets_have_the_published_sizes(side, changes, counts):
    settings = validate(StyleNeRF.schema, read_config(find_config(f"ffhq{side}", "stylenerf")), changes)
    with torch.device("meta"):
        method = StyleNeRF(settings, DataInfo(1, (3, side, side), ()))
    assert (method.generator.num_parameters(), method.discriminator.num_parameters(), method.generator.num_ws) == counts


def test_growth_follows_the_run_and_is_saved_with_the_model(run):
    rows = runs.metrics(run)
    assert [row["growth"] for row in rows] == pytest.approx([0, 0, 0.25, 0.75, 1])
    assert ["nerf_path" in row for row in rows] == [False, False, True, True, True]
    early = hfgen.AutoPipeline.from_pretrained(run / "checkpoints/step-00000003")
    assert early.generator.growth() == (1, 0.25)
    assert early().images[0].size == (16, 16)
    states = [runs.state(run, step) for step in (1, 2, 3)]
    for key, moves in {
        "generator.blocks.0.layer0.magnitude": [False, True],
        "encoder.head.out.bias": [True, True],
    }.items():
        assert [not torch.equal(states[i][f"model/{key}"], states[i + 1][f"model/{key}"]) for i in (0, 1)] == moves


def test_fine_tuning_stays_grown(run):
    hfgen.train("stylenerf", None, QUIET | {"run.init_from": str(run), "train.steps": 1})
    assert runs.metrics()[0]["growth"] == 1
    assert "starting afresh" not in Path("run/log.txt").read_text().lower()


def test_cameras_are_drawn_for_samples_and_held_for_styles(run):
    pipe = hfgen.AutoPipeline.from_pretrained(run)
    ws, z = pipe.styles(generator=torch.manual_seed(0)), torch.zeros(2, 4) + 1
    turned = pipe(ws=ws, yaw=[0.4, 0, -0.4], output_type="raw").images
    torch.testing.assert_close(turned[1:2], pipe(ws=ws, output_type="raw").images, rtol=1e-4, atol=1e-4)
    assert not torch.allclose(turned[0], turned[2], atol=1e-3)
    assert not torch.allclose(*pipe(latents=z, output_type="raw").images, atol=1e-3)
    held = pipe(latents=z, yaw=0.1, pitch=0.2, background=torch.ones(1, 2), output_type="raw").images
    torch.testing.assert_close(*held)
    for options in ({"pitch": 2}, {"radius": 0.1}, {"yaw": [0, 1], "pitch": [0, 0.1, 0.2]}):
        with pytest.raises(hfgen.HfgenError, match=next(iter(options)).replace("yaw", "one camera")):
            pipe(ws=ws, **options)


def test_projection_fits_an_image_from_another_side(run):
    pipe = hfgen.AutoPipeline.from_pretrained(run, camera_predictor=None, encoder=None)
    pipe.set_progress_bar_config(disable=True)
    wanted = pipe(ws=pipe.styles(generator=torch.manual_seed(1)), yaw=0.25).images[0]
    start, end = (pipe(**pipe.project(wanted, steps=steps)._asdict()).images[0] for steps in (0, 80))
    errors = [np.abs(np.asarray(image).astype(int) - np.asarray(wanted)).mean() for image in (start, end)]
    assert errors[1] < errors[0] / 2


def test_render_and_eval(run, capsys):
    trimesh = pytest.importorskip("trimesh")
    main(["render", str(run), "--out", "out", "--frames", "4", "--mesh-resolution", "16"])
    assert Image.open("out/orbit.gif").n_frames == 4
    assert len(list(Path("out/depth").glob("*.png"))) == 8
    cameras = np.genfromtxt("out/depth/cameras.csv", delimiter=",", names=True)
    assert cameras.dtype.names == ("file_name", "yaw", "pitch", "radius", "fov")
    assert (cameras["radius"].tolist(), cameras["fov"].tolist()) == ([1] * 8, [12] * 8)
    mesh = trimesh.load("out/mesh.ply", process=False)
    assert mesh.visual.kind == "vertex"
    assert 0 < mesh.volume < 4 / 3 * np.pi * 0.13**3
    capsys.readouterr()
    main(
        [
            "eval",
            str(run),
            "--data",
            "builtin:objects",
            "--features",
            "pixels",
            "--num",
            "8",
            "--json",
            "data.subset=16",
        ]
    )
    report = json.loads(capsys.readouterr().out)
    assert {"fd", "reprojection", "reprojection_unwarped", "flatness"} < report.keys()
    assert report["path_gap_psnr"] == pytest.approx(-20 * np.log10(report["path_gap"]), rel=1e-4)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"camera__pitch": [-60, 60]}, "past a pole"),
        ({"camera__yaw": [-45, 45]}, "radians"),
        ({"camera__yaw": [0, 0], "camera__pitch": [0, 0]}, "never turns"),
        ({"camera__radius": [0.1, 1]}, "inside the object"),
        ({"camera__radius": [3, 3]}, "out in the background"),
        ({"camera__fov": 0.2}, "camera.fov"),
        ({"model__render_size": 32}, "cannot be doubled"),
        ({"data__resolution": 48}, "power of two"),
        ({"method__data_cameras": True}, "camera_predictor"),
        ({"model__background": "none", "model__background_samples": 4}, "background_samples would have no effect"),
        ({"model__background": "styled", "model__background_dim": 4}, "background_dim would have no effect"),
        ({"model__mapping_dim": 4}, "mapping_dim would have no effect"),
    ],
)
def test_what_cannot_work_is_refused(changes, reason):
    with pytest.raises(hfgen.HfgenError, match=reason):
        train(**changes)
