import pytest
import torch

import hfgen
from hfgen.pipelines import sampling
from support import runs


@pytest.mark.parametrize(("extra", "columns", "rows"), [(0, 8, 10), (10**7, 2, 2)])
def test_a_large_denoiser_on_a_cpu_previews_only_four_images(extra, columns, rows):
    pipe = hfgen.AutoPipeline.from_pretrained(runs.train(train__steps=1))
    pipe.unet.ballast = torch.nn.Parameter(torch.empty(extra))
    assert sampling.preview(pipe, 0, 16).size == (56 * columns, 56 * rows)
