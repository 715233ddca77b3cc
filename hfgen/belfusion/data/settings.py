"""The `data.*` keys of motion."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from hfgen.belfusion.data.skeleton import SKELETONS, Skeleton
from hfgen.config.conditions import CONDITION_KEYS
from hfgen.config.section import AnyCase, Auto, Count, Fraction, Listed, Names, Positive, PositiveCount, Text
from hfgen.config.settings import DataSettings

UNITS = {"m": 1.0, "cm": 0.01, "mm": 0.001, "in": 0.0254, "ft": 0.3048}


def metres(unit: Any) -> Any:
    return UNITS.get(unit.lower(), unit) if isinstance(unit, str) else unit


def axis_name(axis: Any) -> Any:
    return axis.lower().removeprefix("+") if isinstance(axis, str) else axis


Frames = Annotated[PositiveCount, Field(le=10_000)]
Rate = Annotated[float, Field(ge=1, le=10_000)]


class MotionDataSettings(DataSettings):
    omitted = (
        *("classes", "resolution", "channels", "background", "conditional", "shuffle_buffer", "workers", "cache"),
        *("mixing", "labels", "value_range", "vae", "vae_unit_range", "latent_mean", "latent_std"),
        *CONDITION_KEYS,
    )
    alternatives = (("validation", "validation_subjects"), ("skeleton", "parents"))

    source: Text | None = None
    """builtin:walkers; or BVH, .npy, .npz, parquet or Arrow files as a file, folder, archive, glob or Hub dataset."""
    column: Text | None = None
    """The column or array that holds the joint positions; detected when unambiguous."""
    label_column: Text | None = None
    """The column or array that holds each clip's class, which only the metric cmd uses."""
    subset: PositiveCount | None = None
    """Keep this many windows, drawn from all over the source."""
    validation: Annotated[Fraction | PositiveCount | Text, Field(union_mode="left_to_right")] | None = None
    """Hold out whole subjects with about this fraction or number of the windows, or name the split to validate on."""
    select_by: Annotated[Literal["content", "position"], AnyCase] | None = None
    """content, or position for a run that has not recorded its held-out subjects."""
    validation_subjects: Names | None = None
    """Hold out these subjects."""
    subjects: Names | None = None
    """Use only these subjects. A name may be a pattern, or a folder of subjects."""
    clips: Names | None = None
    """Use only these clips. A name may be a pattern."""
    skeleton: Annotated[Literal["h36m", "smpl", "cmu"], AnyCase] | None = None
    """h36m, smpl or cmu: the skeleton of arrays that state none, and the joints to keep of files that do."""
    parents: Annotated[list[int], Listed] | None = None
    """For arrays on another skeleton: each joint's parent, with -1 for the root."""
    joint_names: Names | None = None
    """The names of the joints of data.parents. Left and right are told from them."""
    joints: Names | None = None
    """The joints to keep, by name; by default the hips and all below that are apart from their parent, but fingers
    and helpers."""
    map_rigs: bool = True
    """Find the joints of a clip on another rig by their place in the body, where their names differ."""
    joint_map: Names | None = None
    """Joints of another rig that stand for the model's, as in LeftHand=paw_l,RightHand=paw_r."""
    unit: Annotated[Positive, BeforeValidator(metres)] | None = None
    """The files' unit of length: m, cm, mm, in, ft or a number of metres; by default guessed from the figure's size."""
    up_axis: Annotated[Literal["x", "y", "z", "-x", "-y", "-z"], BeforeValidator(axis_name)] | None = None
    """The files' up axis; by default what they state, or else guessed from the figure's trunk and legs."""
    source_fps: Rate | None = None
    """The files' frames per second; by default what they state, or else data.fps."""
    fps: Rate | None = None
    """The frames per second to resample to; by default the data's own up to 60, and about 30 for faster data."""
    observed_frames: Frames | None = None
    """The frames that a prediction starts from; by default half a second."""
    future_frames: Frames | None = None
    """The frames that are predicted; by default two seconds."""
    stride: PositiveCount = 1
    """Frames between the starts of a clip's windows."""
    mirror: bool = True
    """Mirror half of the training windows, drawn anew each time."""
    swap_sides: bool = False
    """Exchange the left and right joints of a mirrored window, so that it shows a real body."""
    rotate: bool = True
    """Turn each training window about the up axis, by a random whole number of degrees."""
    normalize: Annotated[Literal["off", "standard", "minmax"], AnyCase] = "off"
    """Scale each joint's coordinates: off, standard (by mean and deviation) or minmax (to [-1, 1])."""
    pose_offset: Annotated[list[float], Listed] | None = None
    """What data.normalize subtracts from each coordinate; by default measured on the data."""
    pose_scale: Annotated[list[Positive], Listed] | None = None
    """What data.normalize then divides by; by default measured on the data."""
    multimodal_futures: Annotated[Count, Field(le=256)] = 0
    """Give each training window this many futures of similar windows, as targets in place of its own; 0 is off."""
    multimodal_threshold: Positive = 0.5
    """Two windows are similar when their last observed poses are closer than this, in metres over all joints."""
    workers: Count | None = 0
    cache: Auto = False

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.joint_names and not (self.parents or self.skeleton):
            raise ValueError("joint_names needs data.parents. To choose among named joints, set data.joints")
        self.stated_skeleton()
        return self

    def stated_skeleton(self) -> Skeleton | None:
        return Skeleton.of(self.parents, self.joint_names) if self.parents else SKELETONS.get(self.skeleton or "")
