"""The members that the manual lets a subclass override, and the example that overrides one."""

import runpy

import pytest
import torch

import hfgen
from hfgen.config.schema import validate
from support import runs
from support.paths import QUIET, batch, build

EXAMPLE = runs.ROOT / "examples/min_snr.py"
MinSNR = runpy.run_path(str(EXAMPLE))["MinSNR"]


def test_the_example_is_short_and_uses_only_the_public_names():
    source = EXAMPLE.read_text()
    assert len(source.splitlines()) < 20 and "from hfgen" not in source


@pytest.mark.parametrize(("sigma", "weight"), [(0.1, 5), (0.5, 1), (2, 1 / 16)])
def test_the_example_weighs_the_error_by_the_clamped_snr(sigma, weight):
    """An untrained network returns 0, and then the error of D has the variance σ²·s²/(σ² + s²), for data N(0, s²)."""

    class AtOneLevel(MinSNR):
        def draw_sigma(self, random):
            return torch.full_like(random.uniform(), sigma)

    settings = {"model.channels": 8, "model.channel_mult": [1], "model.num_blocks": 0, "method.augment": 0}
    method = AtOneLevel(validate(MinSNR.schema, settings), hfgen.DataInfo(1000, (1, 4, 4), ()))
    clean = 0.5 * torch.randn(2000, 1, 4, 4, generator=torch.Generator().manual_seed(0))
    _, logged = method.loss(batch(clean, classes=0))
    assert logged["loss"].item() == pytest.approx(weight * sigma**2 * 0.25 / (sigma**2 + 0.25), rel=0.03)


def test_the_example_trains_and_its_model_loads_as_an_edm_pipeline():
    settings = QUIET | {"train.steps": 40, "train.batch_size": 16, "optim.lr": 5e-3, "log.every": 10}
    hfgen.train_script(MinSNR, ["--config", str(runs.tiny_config("edm")), *runs.typed(settings)])
    assert runs.metrics()[-1]["loss"] < 0.8 * runs.metrics()[0]["loss"]
    pipe = hfgen.AutoPipeline.from_pretrained("run")
    assert type(pipe) is hfgen.EDMPipeline and "min-snr on builtin:fashion" in pipe.card.text
    assert torch.equal(pipe.unet.head.weight, runs.state()["average/unet.head.weight"])


@pytest.mark.parametrize("kind", [hfgen.Flow, hfgen.TBSM])
def test_a_subclass_chooses_the_times(kind):
    class Halfway(kind):
        def draw_time(self, random):
            return torch.full_like(random.uniform(), 0.5)

    method, times = build(Halfway), []
    method.unet.register_forward_pre_hook(lambda _, inputs: times.append(inputs[1]))
    method.loss(batch(torch.zeros(3, 1, 8, 8)))
    assert times[0].tolist() == [0.5] * 3


@pytest.mark.parametrize("kind", [hfgen.EDM, hfgen.EDM2, hfgen.Flow, hfgen.TBSM])
def test_a_batchs_conditions_reach_every_call_of_the_network_by_keyword(kind):
    method, seen = build(kind), []

    def take_depth(_, inputs, keywords):
        seen.append(keywords.pop("depth"))
        return inputs, keywords

    method.unet.register_forward_pre_hook(take_depth, with_kwargs=True)
    depth = torch.arange(3.0)
    method.loss(hfgen.Batch(*batch(torch.zeros(3, 1, 8, 8)), {"depth": depth}))
    assert len(seen) == (2 if kind is hfgen.TBSM else 1) and all(value is depth for value in seen)


def test_a_subclass_takes_the_shipped_configs_and_resumes_no_run_of_the_plain_method():
    class Unnamed(hfgen.EDM):
        pass

    settings = {key: value for key, value in runs.tiny(train__steps=1).items() if key != "run.dir"}
    folders = [hfgen.train(kind, "quickstart", settings).name for kind in (hfgen.EDM, Unnamed, MinSNR)]
    assert [name.partition("-fashion")[0] for name in folders] == ["edm", "edm-Unnamed", "min-snr"]
