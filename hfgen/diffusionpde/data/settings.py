"""The `data.*` keys of field data."""

from typing import Annotated, Literal

from pydantic import Field

from hfgen.config.conditions import CONDITION_KEYS
from hfgen.config.section import AnyCase, Listed, Names, Positive, PositiveCount, Size, Text
from hfgen.config.settings import DataSettings

MAX_FIELDS = 256

Numbers = Annotated[list[float], Listed]
Positives = Annotated[list[Positive], Listed]
Chosen = Annotated[list[Text], Listed]


class FieldDataSettings(DataSettings):
    omitted = (
        *("column", "label_column", "classes", "channels", "background", "conditional", "mirror"),
        *("labels", "value_range", "vae", "vae_unit_range", "latent_mean", "latent_std"),
        *CONDITION_KEYS,
    )

    source: Text | None = None
    """builtin:<equation>; a NetCDF, Zarr, .npz, .npy, .mat, HDF5 or .pt file; a folder or glob; a Hub dataset."""
    name: Text | None = None
    """The dataset's configuration, or its folder in a repository that holds several."""
    fields: Names | None = None
    """The arrays or columns that become channels, unknowns first; u_3 is frame 3 of u, and t_500 a level
    of t. By default, all grids."""
    field_names: Names | None = None
    """Other names for those channels, for the model to use."""
    axes: Annotated[str, AnyCase, Field(pattern="^[nhwct]{2,6}$")] | None = None
    """The arrays' axes, such as nhwc: n samples, t time, h rows, w columns, c the rest. Without n, a file is
    a sample."""
    frames: Annotated[PositiveCount, Field(le=MAX_FIELDS)] | None = None
    """Make every window of so many frames a sample, whose fields are u_0, u_1 and so on."""
    crop: Names | None = None
    """Keep these rows and columns, as in 0:64,16:80, or coordinates, as in lat=20:50,lon=-120:-70,time=1990:2020."""
    resolution: Size | None = None
    """A number or [h, w], reached by striding if it divides the stored size, and else by interpolation. Built-in data
    is made at it, or at 128."""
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
    log_fields: Chosen | None = None
    """Model the logarithm of these fields, or of none with []. By default, of heavily skewed ones that are not
    negative, unless data.field_std is given."""
    node_fields: Chosen | None = None
    """Normalise these fields node by node, or none with []. By default those with a fixed pattern, unless
    data.field_std is given."""
    fill_values: Numbers | None = None
    """Stored values that mean `missing`, besides those that the file declares; by default such as 1e20 and -9999."""
    mask: Annotated[Literal["always", "ever"], AnyCase] = "always"
    """Leave out the nodes that are `always` missing, or those that `ever` are. A sample with other gaps is skipped."""

    @property
    def is_recorded(self) -> bool:
        """Whether these are a run's own settings. Its data is then read as it was, with no further doubts."""
        return bool(self.fields and self.resolution and self.field_mean and self.field_std)
