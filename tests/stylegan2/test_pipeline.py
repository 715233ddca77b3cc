import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import hfgen
from hfgen.pipelines.convert import convert
from hfgen.runtime.world import World
from hfgen.stylegan2.metrics import path_length, slerp
from support import reference


@pytest.fixture(scope="module")
def pipe():
    pipe = convert(reference.FOLDER.with_name("stylegan2") / "network-snapshot-uncond.pkl")
    for block in pipe.generator.blocks:  # random weights give images far outside the range
        for tensor in (block.torgb.weight, block.torgb.bias):
            tensor.data *= 0.1
    pipe.set_progress_bar_config(disable=True)
    return pipe


def test_it_loads_without_its_discriminator(pipe):
    pipe.save_pretrained("model")
    shutil.rmtree("model/discriminator")
    loaded = hfgen.AutoPipeline.from_pretrained("model")
    assert loaded.discriminator is None
    assert loaded(generator=torch.manual_seed(1)).images == pipe(generator=torch.manual_seed(1)).images


def test_random_noise_belongs_to_each_sample(pipe):
    def images(*seeds, mode="random"):
        generators = [torch.Generator().manual_seed(seed) for seed in seeds]
        return pipe(generator=generators, noise_mode=mode, output_type="raw").images

    torch.testing.assert_close(images(1, 2)[1:], images(2))
    assert not torch.allclose(images(2), images(2, mode="const"), atol=0.01)


def test_mixing_and_animation(pipe):
    ws = pipe.styles(3, generator=torch.manual_seed(0))
    assert torch.equal(pipe.mix(ws, ws[:1], 3)[2], torch.cat([ws[2, :3], ws[0, 3:]]))
    frames = pipe.animate(ws, "loop.png", num_frames=4)
    assert Image.open("loop.png").n_frames == len(frames) == 12
    assert np.abs(np.stack(frames[::4]).astype(int) - pipe(ws=ws, output_type="uint8").images).max() <= 1


def test_an_animation_replaces_only_an_earlier_one(pipe):
    ws = pipe.styles(2, generator=torch.manual_seed(0))
    Image.new("L", (3, 3)).save("photo.png")
    with pytest.raises(ValueError, match="overwrite=True"):
        pipe.animate(ws, "photo.png", num_frames=2)
    assert Image.open("photo.png").size == (3, 3)
    pipe.animate(ws, "photo.png", num_frames=2, overwrite=True)
    pipe.animate(ws, "photo.png", num_frames=3)
    assert Image.open("photo.png").n_frames == 6


def test_projection_finds_an_image_that_the_generator_made(pipe):
    wanted = pipe(generator=torch.manual_seed(3), truncation_psi=1.5).images[0]

    def error(image):
        return np.abs(np.asarray(image).astype(int) - np.asarray(wanted)).mean()

    start = error(pipe(ws=pipe.project(wanted, steps=0)).images[0])
    assert error(pipe(ws=pipe.project(wanted, steps=120)).images[0]) < start / 4


def test_the_path_length_of_a_linear_generator(monkeypatch):
    """With w = z and an image that is 2·w, a step from one w towards another has E|w′ − w|² / 16 = 2."""
    network = hfgen.StyleGAN2Generator(4, 1, z_dim=16, w_dim=16, mapping_layers=1, channel_max=1, use_noise=False)
    monkeypatch.setattr(network, "styles", lambda z, labels: z[:, None])
    monkeypatch.setattr(network, "forward", lambda ws, noise: 2 * ws.reshape(-1, 1, 4, 4))
    pipe = hfgen.StyleGAN2Pipeline(network)
    assert path_length("ppl", pipe, "pixels", [], 4000, 0, 1000, World()) == pytest.approx(2, rel=0.03)
    on_sphere = path_length("ppl_zfull", pipe, "pixels", [], 4000, 0, 1000, World())
    assert on_sphere == pytest.approx(((torch.pi / 2) ** 2 + 1 / 15) / 16, rel=0.06)
    torch.testing.assert_close(slerp(*torch.eye(2)[:, None], torch.tensor([[1 / 3]])), torch.tensor([[0.75**0.5, 0.5]]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"noise_mode": "some"}, "const, random"),
        ({"ws": torch.zeros(1, 20)}, r"\[N, 8, 20\]"),
        ({"class_labels": 1}, "uncond"),
    ],
)
def test_bad_arguments(pipe, options, message):
    with pytest.raises(hfgen.HfgenError, match=message):
        pipe(**options)
