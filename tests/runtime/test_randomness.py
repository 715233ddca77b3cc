import torch
from hypothesis import given
from hypothesis import strategies as st

from hfgen.runtime.randomness import SampleRandom


@given(st.integers(0, 2**63 - 1), st.lists(st.integers(0, 2**20), min_size=2, max_size=8, unique=True))
def test_a_sample_gets_the_same_numbers_in_any_batch(seed, indices):
    together, alone = (SampleRandom.at(seed, torch.tensor(chosen)) for chosen in (indices, indices[-1:]))
    for shape in [(), (3, 2)]:
        assert torch.equal(together.uniform(*shape)[-1:], alone.uniform(*shape))


def test_normal_draws_follow_the_normal_distribution():
    values = SampleRandom.at(1, torch.arange(500)).normal(400).flatten().sort().values
    ranks = (torch.arange(len(values)) + 0.5) / len(values)
    distance = (torch.distributions.Normal(0, 1).cdf(values) - ranks).abs().max()
    assert distance < 1.63 / len(values) ** 0.5  # Kolmogorov's test at 1 %


def test_samples_elements_draws_and_seeds_are_uncorrelated():
    random = SampleRandom.at(0, torch.arange(500))
    first, second, reseeded = random.normal(400), random.normal(400), SampleRandom.at(1, torch.arange(500)).normal(400)
    for a, b in [(first[1:], first[:-1]), (first[:, 1:], first[:, :-1]), (first, second), (first, reseeded)]:
        assert abs((a * b).mean()) < 4 / a.numel() ** 0.5
