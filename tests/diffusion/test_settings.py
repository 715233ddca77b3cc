import inspect
from pathlib import Path

import pytest

import hfgen
from hfgen.config.conditions import TEXT_KEYS
from hfgen.config.schema import validate
from hfgen.registry import find_schema
from support import runs
from support.paths import QUIET, train

NETWORKS = dict.fromkeys(("ddpmpp", "ncsnpp", "adm"), hfgen.EDMUNet)
NETWORKS |= dict.fromkeys(("dit", "ucgm", "jit"), hfgen.DiffusionTransformer) | {"edm2": hfgen.EDM2UNet}


@pytest.mark.parametrize("method", ["edm", "flow", "tbsm", "diffusionpde"])
def test_the_ignored_keys_are_those_that_the_network_does_not_take(method):
    for arch, network in NETWORKS.items():
        if arch == "edm2" and method in ("edm", "diffusionpde"):
            continue
        model = validate(find_schema(method), {"model.arch": arch}).model
        taken = {"arch", "gradient_checkpointing", *TEXT_KEYS, *inspect.signature(network.__init__).parameters}
        assert model.ignored_keys().keys() == type(model).model_fields.keys() - taken, arch


@pytest.mark.parametrize(
    ("method", "key", "reason"),
    [
        ("edm", "depth", "ddpmpp is a U-Net"),
        ("diffusionpde", "depth", "ddpmpp is a U-Net"),
        ("flow", "channels", "jit is a transformer"),
        ("tbsm", "head_channels", "ucgm is not EDM2's U-Net"),
    ],
)
def test_an_ignored_key_is_refused_when_typed(method, key, reason):
    with pytest.raises(hfgen.UserError, match=f"model.{key} .*{reason}"):
        train(method, **{f"model__{key}": 8})
    assert not Path("run").exists()


def test_the_architecture_may_come_from_automatic_sizing():
    with pytest.raises(hfgen.UserError, match="adm is a U-Net"):
        hfgen.train("flow", overrides={"data.source": "builtin:fashion", "model.depth": 2}, dry_run=True)


def test_ignored_keys_pass_in_a_config_and_in_a_runs_record():
    train("flow", model__arch="adm", model__channels=8, model__channel_mult=[1], train__steps=1)
    assert "depth: 2" in Path("run/config.yaml").read_text()
    hfgen.train("flow", "run/config.yaml", QUIET)
    assert runs.checkpoint_steps()[-1] == 2
