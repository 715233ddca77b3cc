import json
import zipfile
from functools import partial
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
from hfgen.stylegan2.ada import AdaptiveAugmentation
from hfgen.stylegan2.method import StyleGAN2
from hfgen.stylegan2.settings import AdversarialSettings
from support import data, forks, reference, runs
from support.gradients import record

TINY = runs.ROOT / "tests/support/tiny/stylegan2.yaml"
QUIET = {"run.dir": "run", "train.batch_size": 8, "train.threads": 1, "log.preview_every": 0, "log.trackers": []}


def changed(changes):
    return QUIET | {"train.steps": 2} | {key.replace("__", "."): value for key, value in changes.items()}


def train(**changes):
    return hfgen.train("stylegan2", TINY, changed(changes))


@pytest.mark.parametrize(
    ("preset", "side", "classes", "counts"),
    [
        ("cifar", 32, 0, (19_947_539, 20_720_641)),
        ("cifar", 32, 10, (20_215_315, 23_089_664)),
        ("auto", 128, 0, (22_949_277, 23_882_369)),
        ("auto", 256, 0, (23_191_522, 24_001_089)),
        ("paper256", 256, 0, (24_767_458, 24_001_089)),
        ("paper512", 512, 0, (30_276_583, 28_982_849)),
        ("paper1024", 1024, 0, (30_370_060, 29_012_513)),
        ("stylegan2", 1024, 0, (30_370_060, 29_012_513)),
    ],
)
def test_presets_have_the_published_sizes(preset, side, classes, counts):
    info = DataInfo(1000, (3, side, side), tuple(map(str, range(classes))))
    sized = StyleGAN2.suggest(info, 2**34, 1) if preset == "auto" else {}
    with torch.device("meta"):
        method = StyleGAN2(validate(StyleGAN2.schema, sized, read_config(find_config(preset, "stylegan2"))), info)
    assert (method.generator.num_parameters(), method.discriminator.num_parameters()) == counts


@pytest.mark.parametrize(("processes", "batch"), [(1, 16), (8, 64)])
def test_auto_follows_the_resolution_and_the_processes(processes, batch):
    sized = StyleGAN2.suggest(DataInfo(1000, (3, 256, 256), ()), 2**34, processes)
    assert (sized["train.batch_size"], sized["ema.halflife_kimg"]) == (batch, 10 * batch / 32)


def test_lazy_regularisation_rescales_adam():
    with torch.device("meta"):
        phases = StyleGAN2(StyleGAN2.schema(), DataInfo(1, (3, 8, 8), ())).phases()
    assert [(phase.name, phase.every) for phase in phases][1::2] == [("path_length", 4), ("r1", 16)]
    g, d = (phase.optimizers[0].settings for phase in phases[::2])
    assert (g.lr, g.betas[1], d.lr, d.betas[1]) == pytest.approx((0.002, 0.99199, 0.0025 * 0.94118, 0.99059), rel=1e-5)


def test_the_controller_steers_to_its_target_and_is_capped():
    augment, history = AdaptiveAugmentation(AdversarialSettings(ada_kimg=0.1), batch_size=10), []
    for step, sign in enumerate([0.2] * 4 + [0.9] * 16 + [0.9, 0.5, 0.5, 0.4]):
        augment.signs.add(torch.tensor(sign))
        augment.adapt(step, lambda value: value)
        history.append(float(augment.p))
    assert history[3::4] == pytest.approx([0, 0.4, 0.8, 1, 1, 0.6])


def test_each_phase_has_the_same_gradient_on_two_processes():
    script = runs.ROOT / "tests/support/gradients.py"
    settings = [f"{key}={value}" for key, value in QUIET.items() if key != "run.dir"]
    settings += ["train.steps=1", "train.micro_batch=2", "method.augment=0.7"]
    settings += ["optim.lr=1e-30"]  # at a kink of the activation, a rounding error in an update makes R1 jump
    forks.run(2, script, "stylegan2", TINY, "two.pt", "run.dir=two", *settings)
    one = record("stylegan2", TINY, ["run.dir=one", *settings])
    assert len(one) == 4
    assert all(gradient.norm() > 0.01 for gradient in one)
    errors = [reference.error(*pair) for pair in zip(torch.load("two.pt"), one, strict=True)]
    assert max(errors) < 1e-5


def test_the_main_phases_compile_while_the_penalties_run_eagerly(monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager", fullgraph=True))
    torch._dynamo.utils.counters.clear()
    train(run__dir="eager")
    train(train__compile=True)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] >= 6
    assert "unavailable" not in Path("run/log.txt").read_text()
    runs.assert_same_up_to_rounding("run", "eager")


def test_it_learns_a_dark_class_and_a_light_one():
    labels = np.arange(200) % 2
    np.savez(
        "two.npz",
        images=np.random.default_rng(0).integers(0, 100, (200, 4, 4)) + 150 * labels[:, None, None],
        labels=labels,
    )
    plain = {"method__augment": 0, "method__pl_weight": 0}
    brisk = {"optim__eps": 1e-8, "optim__lr": 0.02, "optim__schedule": "linear", "method__r1_every": 16}
    train(
        data__source="two.npz", data__resolution=4, train__steps=250, discriminator__mapping_layers=0, **plain | brisk
    )
    images = hfgen.AutoPipeline.from_pretrained("run")(
        class_labels=[0, 1] * 32, generator=torch.manual_seed(0), output_type="uint8"
    ).images
    assert [images[label::2].mean() for label in (0, 1)] == pytest.approx([50, 200], abs=25)


def test_label_vectors_go_from_nvidias_archive_to_the_pipeline(capsys):
    levels = np.linspace(-0.8, 0.8, 40)
    with zipfile.ZipFile("set.zip", "w") as archive:
        for index, level in enumerate(levels):
            archive.writestr(f"00000/{index}.png", data.encode(Image.new("L", (4, 4), round(128 + 127 * level))))
        labels = [[f"00000/{index}.png", [level, 1]] for index, level in enumerate(levels)]
        archive.writestr("dataset.json", json.dumps({"labels": labels}))
    seen = []

    class Watched(StyleGAN2):
        def discriminator_loss(self, batch):
            seen.append(batch)
            return super().discriminator_loss(batch)

    hfgen.train(Watched, TINY, changed({"data__source": "set.zip", "data__resolution": 4}))
    torch.testing.assert_close(seen[1].samples.mean((1, 2, 3)), seen[1].labels[:, 0], rtol=0, atol=0.01)
    pipe = hfgen.AutoPipeline.from_pretrained("run")
    assert sorted(pipe.generator.labels[:, 0].tolist()) == pytest.approx(levels.tolist())
    z = torch.randn(1, 8, generator=torch.manual_seed(0))
    of_each_label = pipe.styles(class_labels=pipe.generator.labels, latents=z.expand(40, -1))[:, 0]
    drawn = pipe.styles(latents=z.expand(30, -1), generator=torch.manual_seed(0))[:, 0]
    distances, nearest = (drawn[:, None] - of_each_label).norm(dim=2).min(1)
    assert distances.max() < 1e-5
    assert len(nearest.unique()) > 10
    with pytest.raises(hfgen.HfgenError, match="rows of 2 numbers"):
        pipe(class_labels="cat")

    for packed in ("set.npz", "shards"):
        main(["data", "pack", "set.zip", packed])
        capsys.readouterr()
        main(["data", "inspect", packed, "--json"])
        assert json.loads(capsys.readouterr().out)["label_dim"] == 2


def test_a_collapse_and_a_probability_near_its_cap_are_reported():
    class Collapsed(StyleGAN2):
        def before_step(self, progress):
            self.generator.mapping.layers[0].weight.data.zero_()
            self.augment.p.fill_(0.9)

    train(run__dir="healthy")
    hfgen.train(Collapsed, TINY, changed({"ema__halflife_kimg": 0}))
    for words in ("is collapsing", "may leak"):
        assert words in Path("run/log.txt").read_text()
        assert words not in Path("healthy/log.txt").read_text()


def test_commands(capsys):
    train(train__precision="bf16", eval__every=2, eval__metrics="ppl,fd", eval__features="pixels", eval__samples=8)
    assert runs.metrics()[-1]["eval/ppl"] > 0
    main(["sample", "run", "--out", "same.npz", "--num", "4", "--truncation", "0", "--noise-mode", "none"])
    assert np.ptp(np.load("same.npz")["images"], axis=0).max() == 0
    with pytest.raises(SystemExit):
        main(["sample", "run", "--out", "more", "--steps", "3"])
    assert "has no num_inference_steps" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("changes", "remedy"),
    [
        ({"method__augment": "fixed"}, "ada to adapt it, or a fixed one"),
        ({"method__transforms": "rotate"}, "one of blit, geom"),
        ({"method__augment": 2}, "less than or equal to 1"),
        ({"data__source": "plain.npy", "data__conditional": True}, "has no labels"),
        ({"train__batch_size": 6, "discriminator__mbstd_group": 4}, "mbstd_group=2"),
        ({"data__resolution": 28}, "data.resolution=32"),
        ({"model__mapping_layers": 1, "model__mapping_dim": 4}, "mapping_dim would have no effect"),
        ({"discriminator__mbstd_features": 0, "discriminator__mbstd_group": 4}, "mbstd_group would have no effect"),
        ({"discriminator__mapping_layers": 0, "discriminator__mapping_rate": 1}, "mapping_rate would have no effect"),
    ],
)
def test_what_cannot_work_is_refused(changes, remedy):
    np.save("plain.npy", np.zeros((9, 8, 8), np.uint8))
    with pytest.raises(hfgen.HfgenError, match=remedy):
        train(**changes)
    assert not Path("run").exists()
