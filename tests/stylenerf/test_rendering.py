import math

import pytest
import torch

from hfgen.runtime.randomness import SampleRandom
from hfgen.stylenerf.data import Shape, bear
from hfgen.stylenerf.metrics import View, plane_residual, reproject
from hfgen.stylenerf.rendering import (
    CameraPrior,
    Cameras,
    importance_samples,
    march,
    march_background,
    pixel_grid,
    positional_encoding,
    stratified_samples,
)
from hfgen.stylenerf.views import surface

BALL = Shape(torch.zeros(1, 3), torch.full((1, 3), 0.08), torch.ones(1, 3), 100)


def camera(yaw=0.0, pitch=0.0, radius=1.0, fov=12.0):
    return Cameras(*torch.tensor([[yaw], [pitch], [radius], [fov]]))


def test_the_frontal_camera_sits_on_x_with_y_to_its_right_and_z_up():
    origin, directions = camera(fov=90.0).rays(pixel_grid(2))
    torch.testing.assert_close(origin, torch.tensor([[[1.0, 0, 0]]]))
    torch.testing.assert_close(directions[0, :2], torch.tensor([[-1, -0.5, 0.5], [-1, 0.5, 0.5]]))
    turned = camera(0.7, -0.4, 1.5)
    origin, directions = turned.rays(pixel_grid(3))
    torch.testing.assert_close(turned.project(origin + 1.2 * directions), (pixel_grid(3), torch.full((1, 9), 1.2)))


def test_priors_have_the_stated_spread():
    uniform = SampleRandom.at(0, torch.arange(40_000)).uniform(3)

    def draw(**options):
        return (prior := CameraPrior(**options)).cameras(prior.modes(uniform))

    assert [float(angle.std()) for angle in draw()[:2]] == pytest.approx([0.3, 0.155], rel=0.02)
    assert draw(distribution="uniform", yaw=(-3, 3)).yaw.std() == pytest.approx(3**0.5, rel=0.02)
    assert draw(distribution="sphere", pitch=(-1.57, 1.57)).pitch.sin().std() == pytest.approx(3**-0.5, rel=0.02)


def test_the_encoding_has_sines_and_then_cosines_for_each_octave():
    expected = [math.sin(math.pi / 4), 1, math.cos(math.pi / 4), 0, 1, 0, 0, -1]
    assert positional_encoding(torch.tensor([0.25, 0.5]), 2).tolist() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("counts", [(5, 0), (14, 14)])
def test_a_slab_lets_through_what_beers_law_says(counts):
    origins, directions = camera(fov=60.0).rays(pixel_grid(3))
    _, weights, _ = march(
        lambda points: (torch.full(points.shape[:3], 2.0), points), origins, directions, 0.12, counts, 3
    )
    torch.testing.assert_close(1 - weights.sum(2), (-6 * 0.24 * directions.norm(dim=2)).exp())


def test_importance_samples_find_the_depth_of_a_sphere():
    view, errors = camera(0.5, 0.2), []
    exact = BALL.trace(view, 16)[1].flatten()
    for fine in (0, 32):
        depths, weights, points = march(
            lambda points: (1e4 * (points.norm(dim=3) < 0.08), points), *view.rays(pixel_grid(16)), 0.12, (16, fine), 1
        )
        assert weights.sum(2)[0, exact.isinf()].max() == 0
        errors.append(((weights * depths).sum(2)[0] - exact)[exact < 0.97].abs().mean())
    assert errors[1] < 0.6 * errors[0] < 0.006
    assert (weights[..., None] * points).sum(2)[0, exact < 0.97].norm(dim=1).mean() == pytest.approx(0.08, abs=0.004)


def test_resampling_follows_the_weights_and_jitter_keeps_its_strata():
    positions, weights = torch.linspace(0, 1, 5), torch.tensor([9, 0.25, 0, 0.75, 9])
    assert importance_samples(positions, weights, torch.tensor([0.125, 0.625])).tolist() == pytest.approx(
        [0.25, 0.75], abs=1e-4
    )
    drawn = stratified_samples(3, torch.empty(1, 4000, 3), SampleRandom.at(0, torch.arange(1)))[0]
    assert torch.cat(drawn.aminmax(dim=0)).tolist() == pytest.approx([0, 0.25, 0.75, 0.25, 0.75, 1], abs=0.002)


def test_the_background_is_looked_up_where_a_ray_leaves_each_sphere():
    origins, directions = camera(0.3, fov=60.0).rays(pixel_grid(3))  # the middle ray passes through the origin
    radii, weights, inputs = march_background(lambda inputs: (inputs[..., 3], inputs), origins, directions, 0.5, 4)
    points = inputs[:, :, :3, :3] * radii[:, :, :3, None]
    assert torch.linalg.cross(points - origins[:, :, None], directions[:, :, None]).abs().max() < 1e-5
    torch.testing.assert_close(points.norm(dim=3)[0, 4], torch.tensor([2.0, 3, 6]))
    torch.testing.assert_close(weights.sum(2), torch.ones(1, 9))


def view_of(shape, cameras, claimed=None):
    image, depth = shape.trace(cameras, 96)
    return View(
        image[None], depth.nan_to_num(posinf=2)[None, None], depth.isfinite().float()[None, None], claimed or cameras
    )


@pytest.mark.parametrize("shape", [BALL, bear(0)[0]])
def test_reprojection_holds_with_the_right_camera_and_fails_with_a_wrong_one(shape):
    first = view_of(shape, camera(-0.15))
    right = reproject(first, view_of(shape, camera(0.15)), 0.005)
    wrong = reproject(first, view_of(shape, camera(0.15), claimed=camera(-0.45)), 0.005)
    assert right.error < 0.1 * right.unwarped_error
    assert right.pixels > 0.8 * right.solid_pixels
    assert wrong.error / wrong.pixels > 5 * right.error / right.pixels


def test_a_billboard_is_flat_from_any_side_and_a_ball_is_not():
    billboard = BALL._replace(radii=torch.tensor([[2e-3, 0.08, 0.08]]))
    assert plane_residual(view_of(billboard, camera(0.4))) < 1e-3
    # Over a disc, the height of a hemisphere has a variance of r²/18.
    assert plane_residual(view_of(BALL, camera(radius=2.0, fov=6.0))) == pytest.approx(0.08 / 18**0.5, rel=0.1)


def test_the_mesh_of_a_ball_is_closed_and_faces_outwards():
    pytest.importorskip("trimesh")
    centre = torch.tensor([0.01, 0.02, -0.03])
    mesh = surface(lambda points: 30 + 1000 * (0.06 - (points - centre).norm(dim=1)), 0.12, 40, 30)
    assert mesh.is_watertight
    assert mesh.volume == pytest.approx(4 / 3 * math.pi * 0.06**3, rel=0.02)
    assert mesh.center_mass == pytest.approx(centre.numpy(), abs=1e-4)
