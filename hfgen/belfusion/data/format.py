"""The form of the motion that a model works on. It is saved with the model."""

from dataclasses import dataclass
from functools import cached_property

from hfgen.belfusion.data.skeleton import Skeleton


@dataclass(frozen=True)
class MotionFormat:
    joint_names: list[str]
    """The root first. Poses are relative to it and leave it out."""
    parents: list[int]
    bone_lengths: list[float]
    """In metres."""
    fps: float
    observed_frames: int
    future_frames: int
    up_axis: str = "y"
    """That of the training files."""
    unit: float = 1.0
    """That of the training files, in metres."""
    pose_offset: list[float] | None = None
    pose_scale: list[float] | None = None

    @cached_property
    def skeleton(self) -> Skeleton:
        return Skeleton.of(self.parents, self.joint_names)

    @property
    def reach(self) -> float:
        return self.skeleton.reach(self.bone_lengths)

    @property
    def joints(self) -> int:
        """Without the root."""
        return len(self.parents) - 1

    @property
    def frames(self) -> int:
        return self.observed_frames + self.future_frames
