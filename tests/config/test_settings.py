import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hfgen import HfgenError
from hfgen.config.schema import describe, dump, validate
from hfgen.config.text import find_config, parse_overrides, read_config, to_yaml
from hfgen.diffusion.settings import EDMSettings
from support.data import put

CLEAN = "optim:\n  lr: 1e-3\nmodel:\n  arch: adm\n  channel_mult: [1, 2]\ntrain:\n  steps: 1e4\n  compile: false\n"


def load(content="", *overrides):
    return validate(EDMSettings, read_config(put("config.yaml", content)), parse_overrides(overrides))


def test_overrides_beat_the_file_which_beats_the_defaults():
    settings = load(CLEAN, "model.channel_mult=1,2,4")
    assert (settings.optim.lr, settings.train.steps, settings.train.compile) == (0.001, 10_000, False)
    assert (settings.model.channel_mult, settings.model.channels, settings.model.dropout) == ([1, 2, 4], 192, 0.13)


def test_one_duration_replaces_the_others():
    train = load(CLEAN, "train.minutes=2").train
    assert (train.steps, train.kimg, train.epochs, train.minutes) == (None, None, None, 2)
    assert load("", "ema.decay=0.99").ema.halflife_kimg is None


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n\r\n"),
        CLEAN.upper(),
        f"# Größe\n---\n{CLEAN}log:\n".encode(),
        "optim.lr: 0.001\nmodel: {arch: adm, channel-mult: '1,2'}\ntrain: {steps: 10_000, compile: off}",
    ],
)
def test_a_file_means_the_same_however_it_was_saved(content):
    assert load(content) == load(CLEAN)


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_a_file_in_another_encoding_is_refused_by_name(encoding):
    with pytest.raises(HfgenError, match=r"\.yaml is not UTF-8 text\. Save it as UTF-8"):
        load(f"# Größe\n{CLEAN}".encode(encoding))


@pytest.mark.parametrize(
    ("override", "key", "value"),
    [
        ("data.resolution=64", "data.resolution", [64, 64]),
        ("data.resolution=[96, 160]", "data.resolution", [96, 160]),
        ("data.resolution=96x160", "data.resolution", [96, 160]),
        ("data.revision=0123e4", "data.revision", "0123e4"),
        ("data.split=no", "data.split", "no"),
        ("data.source=[ab]*.png", "data.source", "[ab]*.png"),
        ("data.validation=0.1", "data.validation", 0.1),
        ("data.validation=500", "data.validation", 500),
        ("data.validation=test", "data.validation", "test"),
        ("log.trackers=[]", "log.trackers", []),
        ("ema.rampup=null", "ema.rampup", None),
        ("run.name=a=b: c", "run.name", "a=b: c"),
    ],
)
def test_values_take_the_type_of_their_key(override, key, value):
    assert dump(load("", override))[key] == value


@pytest.mark.parametrize(
    ("content", "override", "message"),
    [
        ("", "train.batchsize=4", "Unknown setting train.batchsize. Did you mean train.batch_size?"),
        ("", "lr=0.1", "Did you mean optim.lr?"),
        ("", "train=4", "train is a section"),
        ("", "train.steps", "key=value"),
        ("", "train.steps=many", "train.steps=many: should be a valid integer"),
        ("", "train.steps=true", "train.steps=true"),
        ("", "optim.lr=nan", "optim.lr=nan"),
        ("", "optim.lr=0,001", "optim.lr=0,001: should be a valid number"),
        ("", "model.arch=unet", "'ddpmpp', 'ncsnpp', 'adm'"),
        ("", "hub.training_state=true", "needs hub.repo_id"),
        ("train: {steps: 1, kimg: 2}", "run.seed=1", "only one of steps and kimg"),
        ("train:\n\tsteps: 1", "run.seed=1", "line 2"),
        ("train:\n  steps: 1\n  steps: 2", "run.seed=1", "line 3: train.steps is set twice"),
        ("train:\n  steps: 1;", "run.seed=1", "train.steps=1;"),
        ("- a list", "run.seed=1", "should hold sections"),
        ("run: &a {name: *a}", "run.seed=1", "alias"),
    ],
)
def test_mistakes_are_named(content, override, message):
    with pytest.raises(HfgenError, match=re.escape(message)):
        load(content, override)


@given(st.text(st.characters(codec="utf-8"), min_size=1) | st.sampled_from(["null", "None", "~", "1e3", "*a", "no"]))
def test_a_written_config_reads_back_the_same(tmp_path_factory, name):
    settings = validate(EDMSettings, {"run.name": name, "train.epochs": 1.5, "optim.eps": 1e-8, "ema.rampup": None})
    path = put(tmp_path_factory.getbasetemp() / "written.yaml", to_yaml(dump(settings)))
    assert validate(EDMSettings, read_config(path)) == settings


def test_every_key_is_explained_in_the_help():
    text = describe(EDMSettings)
    for key, field in EDMSettings.entries():
        assert field.description and f"  {key}=" in text
    assert "  train.batch_size=512\n      The global batch" in text


def test_shipped_configs_are_found_by_name():
    assert find_config("cifar10", "edm") == find_config("configs/edm/cifar10.yaml", "edm")
    with pytest.raises(HfgenError, match="Did you mean cifar10"):
        find_config("cifar", "edm")
