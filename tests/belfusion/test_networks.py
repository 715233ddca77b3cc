import pytest
import torch

from hfgen import BehaviourDenoiser, BehaviourModel, ObservationEncoder
from hfgen.belfusion.networks import CodeRange, ConstantInputGRU, ObservationDecoder


def count(*networks):
    return sum(parameter.numel() for network in networks for parameter in network.parameters())


@pytest.mark.parametrize(
    ("size", "expected"),
    [(48, [124_928, 172_976, 105_264, 21_888, 237_976]), (63, [132_608, 180_671, 107_199, 24_768, 246_751])],
)
def test_parameter_counts_are_the_papers(size, expected):
    with torch.device("meta"):
        behaviour, observation = BehaviourModel(size), ObservationEncoder(size)
        counts = [count(behaviour.encoder), count(behaviour.coupler), count(ConstantInputGRU(128, 128, size))]
        assert [*counts, count(observation), count(observation, ObservationDecoder(size, 64, True))] == expected
        assert count(BehaviourDenoiser()) == 12_657_121


def test_the_unrolled_gru_equals_pytorchs():
    torch.manual_seed(0)
    unroller, constant = ConstantInputGRU(5, 7, 3), torch.randn(4, 5)
    torch.testing.assert_close(unroller.states(constant, 9), unroller.gru(constant[:, None].repeat(1, 9, 1))[0])


@pytest.mark.parametrize("options", [{"arch": "mlp"}, {"arch": "unet", "channel_mult": [1, 1, 2]}])
def test_a_guess_depends_on_its_own_noise_timestep_and_observation_only(options):
    torch.manual_seed(0)
    denoiser = BehaviourDenoiser(32, 4, **options).requires_grad_(False)
    for parameter in denoiser.parameters():
        parameter.normal_(0, 0.1)
    noisy, timesteps, observation = torch.randn(2, 3, 32), torch.tensor([1, 7]), torch.randn(2, 4)
    guess = denoiser(noisy, timesteps, observation)[1:, 2:]
    torch.testing.assert_close(denoiser(noisy[1:, 2:], timesteps[1:], observation[1:]), guess)
    for other in ((timesteps[:1], observation[1:]), (timesteps[1:], observation[:1])):
        assert not torch.allclose(denoiser(noisy[1:, 2:], *other), guess, atol=1e-5)


def test_a_codes_range_becomes_the_unit_range_even_where_it_is_constant():
    codes, scaling = torch.tensor([[1.0, 5], [3, 5], [2, 5]]), CodeRange(2)
    scaling.fit(codes)
    assert scaling(codes).tolist() == [[-1, 0], [1, 0], [0, 0]]
    torch.testing.assert_close(scaling.inverse(scaling(codes)), codes)
