"""The `data.*` keys of field data."""

from typing import Annotated, Literal

from pydantic import Field

from hfgen.config.conditions import CONDITION_KEYS
from hfgen.config.section import AnyCase, Listed, Names, Positive, Size, Text
from hfgen.config.settings import DataSettings

MAX_FIELDS = 256

Numbers = Annotated[list[float], Listed]
Positives = Annotated[list[Positive], Listed]


class FieldDataSettings(DataSettings):
    omitted = (
        *("column", "label_column", "classes", "channels", "background", "conditional", "mirror"),
        *("labels", "value_range", "vae", "vae_unit_range", "latent_mean", "latent_std"),
        *CONDITION_KEYS,
    )

    source: Text | None = None
    """builtin:<equation>; a .npz, .npy, .mat, HDF5 or .pt file; a folder or glob of them; a Hub id or an hf:// URL."""
    name: Text | None = None
    """The dataset's configuration, or its folder in a repository that holds several."""
    fields: Names | None = None
    """The arrays or columns that become channels, unknowns first; u_3 is frame 3 of u. By default, all grids."""
    field_names: Names | None = None
    """Other names for those channels, for the model to use."""
    axes: Annotated[str, AnyCase, Field(pattern="^[nhwct]{2,6}$")] | None = None
    """The arrays' axes, such as nhwc: n samples, h rows, w columns, c or t the rest. Without n, a file is a sample."""
    resolution: Size | None = None
    """A number or [h, w] that divides the stored size, reached by striding. Built-in data is made at it, or at 128."""
    equation: Annotated[Literal["darcy", "poisson", "helmholtz", "burgers", "navier-stokes"] | None, AnyCase] = None
    """darcy, poisson, helmholtz, burgers or navier-stokes: the data obeys it, so its residual and symmetries apply."""
    scale: Numbers | None = None
    """For data that is stored normalised: physical = offset + scale × stored. By default, from metadata.json."""
    offset: Numbers | None = None
    """See data.scale. Each of the two is one number, or one for each field."""
    field_mean: Numbers | None = None
    """Each field's mean in physical units; by default from metadata.json, or else measured."""
    field_std: Positives | None = None
    """Each field's standard deviation in physical units; by default from metadata.json, or else measured."""
