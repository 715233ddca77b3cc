"""The methods that ship with hfgen. Naming one imports only that one."""

from importlib import import_module
from typing import TYPE_CHECKING

from hfgen.errors import UserError, did_you_mean, listing

if TYPE_CHECKING:
    from hfgen.methods.base import Method

METHODS = {
    "edm": "EDM",
    "edm2": "EDM2",
    "flow": "Flow",
    "tbsm": "TBSM",
    "stylegan2": "StyleGAN2",
    "stylenerf": "StyleNeRF",
    "diffusionpde": "DiffusionPDE",
    "belfusion": "BeLFusion",
}


def check_name(name: str) -> str:
    if name not in METHODS:
        raise UserError(f"Unknown method {name}.{did_you_mean(name, METHODS)} The methods are: {listing(METHODS)}.")
    return name


def find_method(name: "str | type[Method]") -> "type[Method]":
    if not isinstance(name, str):
        return name
    return getattr(import_module(f"hfgen.methods.{check_name(name)}"), METHODS[name])
