"""All that the core knows of the families. Each `module:name` is imported on first use."""

from collections.abc import Mapping
from importlib import import_module
from typing import TYPE_CHECKING, Any, NamedTuple

from hfgen.errors import UserError, did_you_mean, listing

if TYPE_CHECKING:
    from hfgen.config.settings import Settings
    from hfgen.method import Method


class Family(NamedTuple):
    methods: Mapping[str, tuple[str, str]]
    """Each method's class and its settings. The settings import no PyTorch, so that `--help` is quick."""
    commands: Mapping[str, str] = {}
    """For each command, the function that adds its parser."""
    data_kinds: Mapping[str, str] = {}
    """For `hfgen data`, the `Kind` of any data other than images."""
    image_sources: Mapping[str, str] = {}
    """For each `data.source` that the family generates, the function that opens it."""
    evaluators: Mapping[str, str] = {}
    """For each pipeline that makes no images, the function behind `hfgen.evaluate`."""
    model_metrics: Mapping[tuple[str, ...], str] = {}
    """Metrics that need the model and not only its images, with the function that takes them."""
    converters: Mapping[str, tuple[str, str]] = {}
    """For each network class in NVIDIA's snapshots, its method and the function that makes its pipeline."""
    stock_pipelines: Mapping[str, str] = {}
    """For each pipeline of Diffusers that it takes, the module whose `load` and `wrap` make an hfgen pipeline of it."""
    exporters: Mapping[tuple[str, str], str] = {}
    """For each pipeline class and format of `hfgen export`, the function that writes it."""


PATH_METRICS = ("ppl", "ppl_zfull", "ppl_wfull", "ppl_zend", "ppl_wend")
SHAPE_METRICS = ("reprojection", "path_gap", "flatness")

FAMILIES = (
    Family(
        methods={
            "edm": ("diffusion.edm:EDM", "diffusion.settings:EDMSettings"),
            "edm2": ("diffusion.edm2:EDM2", "diffusion.settings:EDM2Settings"),
            "flow": ("diffusion.flow:Flow", "diffusion.settings:FlowSettings"),
            "tbsm": ("diffusion.tbsm:TBSM", "diffusion.settings:TBSMSettings"),
        },
        converters={
            "VPPrecond": ("edm", "diffusion.convert:convert_edm"),
            "VEPrecond": ("edm", "diffusion.convert:convert_edm"),
            "EDMPrecond": ("edm", "diffusion.convert:convert_edm"),
            "iDDPMPrecond": ("edm", "diffusion.convert:convert_edm"),
            "Precond": ("edm2", "diffusion.convert:convert_edm2"),
        },
        stock_pipelines=dict.fromkeys(
            ("DDPMPipeline", "DDIMPipeline", "DiTPipeline", "StableDiffusionPipeline"), "diffusion.stock.loading"
        ),
        exporters={
            ("StockPipeline", "diffusers"): "diffusion.export.diffusers:from_stock",
            ("EDMPipelineBase", "diffusers"): "diffusion.export.diffusers:from_edm",
            ("FlowPipeline", "diffusers"): "diffusion.export.diffusers:from_flow",
            ("DenoiserPipeline", "onnx"): "diffusion.export.onnx:to_onnx",
        },
    ),
    Family(
        methods={"stylegan2": ("stylegan2.method:StyleGAN2", "stylegan2.settings:StyleGAN2Settings")},
        model_metrics={PATH_METRICS: "stylegan2.metrics:scores"},
        converters={"Generator": ("stylegan2", "stylegan2.convert:convert_stylegan2")},
        exporters={("StyleGAN2Pipeline", "onnx"): "stylegan2.export:to_onnx"},
    ),
    Family(
        methods={"stylenerf": ("stylenerf.method:StyleNeRF", "stylenerf.settings:StyleNeRFSettings")},
        commands={"render": "stylenerf.commands:add_parser"},
        image_sources={"builtin:objects": "stylenerf.data:source"},
        model_metrics={SHAPE_METRICS: "stylenerf.metrics:scores"},
        exporters={("StyleNeRFPipeline", "onnx"): "stylenerf.export:to_onnx"},
    ),
    Family(
        methods={"diffusionpde": ("diffusionpde.method:DiffusionPDE", "diffusionpde.settings:DiffusionPDESettings")},
        commands={"solve": "diffusionpde.commands:add_parser"},
        data_kinds={"fields": "diffusionpde.data.kind:KIND"},
        evaluators={"DiffusionPDEPipeline": "diffusionpde.metrics:evaluate"},
    ),
    Family(
        methods={"belfusion": ("belfusion.method:BeLFusion", "belfusion.settings:BeLFusionSettings")},
        commands={"predict": "belfusion.commands:add_parser"},
        data_kinds={"motion": "belfusion.data.kind:KIND"},
        evaluators={"BeLFusionPipeline": "belfusion.metrics:evaluate"},
    ),
)


def _of_all_families(field: str) -> dict[Any, Any]:
    return {key: value for family in FAMILIES for key, value in getattr(family, field).items()}


METHODS: dict[str, tuple[str, str]] = _of_all_families("methods")
COMMANDS: dict[str, str] = _of_all_families("commands")
DATA_KINDS: dict[str, str] = _of_all_families("data_kinds")
IMAGE_SOURCES: dict[str, str] = _of_all_families("image_sources")
EVALUATORS: dict[str, str] = _of_all_families("evaluators")
MODEL_METRICS: dict[tuple[str, ...], str] = _of_all_families("model_metrics")
CONVERTERS: dict[str, tuple[str, str]] = _of_all_families("converters")
STOCK_PIPELINES: dict[str, str] = _of_all_families("stock_pipelines")
EXPORTERS: dict[tuple[str, str], str] = _of_all_families("exporters")


def load(reference: str) -> Any:
    module, _, name = reference.partition(":")
    return getattr(import_module(f"hfgen.{module}"), name)


def check_name(name: str) -> str:
    if name not in METHODS:
        raise UserError(f"Unknown method {name}.{did_you_mean(name, METHODS)} The methods are: {listing(METHODS)}.")
    return name


def find_method(name: "str | type[Method]") -> "type[Method]":
    return load(METHODS[check_name(name)][0]) if isinstance(name, str) else name


def find_schema(name: "str | type[Method]") -> "type[Settings]":
    return load(METHODS[check_name(name)][1]) if isinstance(name, str) else name.schema
