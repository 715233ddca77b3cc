from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

from hfgen import EDM, Flow, Progress, UserError, cli
from hfgen.config.schema import validate
from hfgen.data.dataset import DataInfo
from support import runs, stand_ins
from support.paths import batch, shake, train


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dinov2")
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 28, "patch_size": 14}
    config = transformers.Dinov2WithRegistersConfig(**sizes)
    transformers.Dinov2WithRegistersModel(config).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text('{"size": 28, "image_mean": [0, 0, 0], "image_std": [1, 1, 1]}')
    return str(folder)


def build(kind, encoder, weight):
    torch.manual_seed(0)
    model = {"arch": "jit", "width": 16, "depth": 3, "heads": 2, "patch_size": 4, "class_tokens": 2, "dropout": 0}
    values = {f"model.{key}": value for key, value in model.items()} | ({"method.augment": 0} if kind is EDM else {})
    values |= {"method.repa_weight": weight, "method.repa_encoder": encoder, "method.repa_width": 8}
    method = kind(validate(kind.schema, values | {"method.repa_block": 2}), DataInfo(10, (3, 8, 8), ("a", "b", "c")))
    shake(method.unet)
    return method


def images():
    return batch(2 * torch.rand(3, 3, 8, 8, generator=torch.Generator().manual_seed(0)) - 1)


def objective(method):
    result = method.phases()[0].loss(images())
    return result[0] if isinstance(result, tuple) else result


@pytest.mark.parametrize(("kind", "values"), [(Flow, 1), (EDM, 192)])
def test_a_perfect_projection_lowers_the_mean_loss_by_the_weight(kind, values, encoder):
    aligned, plain = build(kind, encoder, 0.5), build(kind, encoder, 0)
    pixels = torch.nn.functional.interpolate(images().samples / 2 + 0.5, 28, mode="bicubic")
    patches = transformers.AutoModel.from_pretrained(encoder)(pixels).last_hidden_state[:, 5:]  # a class, 4 registers
    aligned.projector.register_forward_hook(lambda *_: 3 * patches)
    assert (objective(aligned) - objective(plain)).item() / values == pytest.approx(-0.5, abs=1e-4)
    assert objective(aligned.eval()) == objective(plain.eval())


def test_only_the_earlier_blocks_learn_from_it_and_only_until_its_last_step(encoder):
    def changed(step):
        aligned, plain = build(Flow, encoder, 0.5), build(Flow, encoder, 0)
        aligned.before_step(Progress(step, 0, 0))
        for method in (aligned, plain):
            objective(method).backward()
        assert all(parameter.grad is not None for parameter in aligned.projector.parameters())
        pairs = zip(aligned.unet.blocks, plain.unet.blocks, strict=True)
        return [not torch.equal(ours.qkv.weight.grad, theirs.qkv.weight.grad) for ours, theirs in pairs]

    assert (changed(199_999), changed(200_000)) == ([True, True, False], [False] * 3)


def test_a_latent_run_learns_the_features_resumes_exactly_and_exports_no_projector(encoder):
    settings = {"data__vae": stand_ins.vae("vae", 2), "data__channels": 3, "data__resolution": 16, "optim__lr": 0.02}
    settings |= {"method__repa_weight": 1, "method__repa_encoder": encoder, "method__repa_width": 8}
    settings |= {"optim__name": "muon", "model__gradient_checkpointing": True}
    train("flow", train__steps=12, **settings)
    for steps in (5, 12):
        train("flow", run__dir="resumed", train__steps=steps, **settings)
    runs.assert_identical("run", "resumed")
    first, *_, last = (row["repa"] for row in runs.metrics())
    assert last < min(first - 0.3, -0.3)
    assert any("projector" in key for key in runs.state())
    assert not any("repa_encoder" in key for key in runs.state())
    (exported,) = Path("run/pipeline/unet").glob("*.safetensors")
    assert {f"average/unet.{key}" for key in load_file(exported)} == {k for k in runs.state() if "average/" in k}
    train("flow", run__dir="tuned", run__init_from="run", **settings)

    cli.main(["data", "pack", "builtin:fashion", "packed.npz", "data.vae=vae", "data.channels=3", "data.subset=8"])
    with pytest.raises(UserError, match="holds only latents"):
        train("flow", run__dir="packed", data__source="packed.npz", **settings | {"data__resolution": None})


@pytest.mark.parametrize(
    ("values", "message"),
    [({}, "needs a model.arch of dit"), ({"model.arch": "dit", "method.augment": 0.1}, "needs method.augment=0")],
)
def test_what_cannot_be_aligned_is_refused(values, message):
    with pytest.raises(UserError, match=message):
        validate(EDM.schema, values | {"method.repa_weight": "0.5"})
    assert validate(EDM.schema, {"model.arch": "dit", "method.repa_weight": "0.5"}).method.augment == 0
