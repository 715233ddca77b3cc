"""Clips as arrays of joint positions: in `.npy` and `.npz` files, or in the rows of parquet, Arrow or JSON Lines."""

import re
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.json
import pyarrow.parquet as pq

from hfgen.belfusion.data.settings import MotionDataSettings, axis_name, metres
from hfgen.belfusion.data.skeleton import AXES, MAX_BYTES, SKELETONS, Clip, Skeleton, columns_of
from hfgen.data.formats.columns import class_names, nested_array, nesting
from hfgen.data.labels import find_column, plain
from hfgen.data.records import Broken
from hfgen.data.storage.files import File, suffix_of
from hfgen.data.unpickling import read_npy
from hfgen.errors import listing
from hfgen.files import decode_text

Fields = Mapping[str, Any]

POSITIONS = ("positions", "positions3d", "jointpositions", "joints", "joints3d", "keypoints", "keypoints3d", "motion")
_SYNONYMS = {
    "name": ("clipnames", "clipname", "name", "names"),
    "subject": ("subjects", "subject", "subjectid"),
    "label": ("labels", "label", "actions", "action", "class"),
    "split": ("splits", "split"),
    "fps": ("fps", "framerate", "mocapframerate"),
    "unit": ("unit", "units"),
    "up_axis": ("upaxis",),
    "joint_names": ("jointnames",),
    "parents": ("parents",),
}
_H36M_CLASSES = {"TakingPhoto": "Photo", "WalkingDog": "WalkDog"}

RAW_AMASS = (
    "it holds AMASS's body-model parameters, not joint positions. Apply the SMPL+H model, which needs a licence of "
    "its own, save the joints as [frames, joints, 3], and set data.skeleton=smpl"
)


def read_arrays(file: File, settings: MotionDataSettings) -> Iterator[Clip | Broken]:
    content = _load_arrays(file)
    if "betas" in content and not set(map(plain, content)) & set(POSITIONS) and not settings.column:
        has_motion = "poses" in content or "pose_body" in content
        yield Broken(file.name, RAW_AMASS if has_motion else "it holds only a body's shape", int(has_motion))
        return
    if {"futures", "observed", "root", "parents", "joint_names"} <= content.keys():
        content = _prediction_as_clips(content)
    fields = named_fields(content, settings, file.name)
    usual = [key for name in POSITIONS for key in content if plain(key) == name]
    if settings.column and suffix_of(file.name) == "npz":
        usual = [find_column(list(content), settings.column, "data.column", file.name)]
    keys = usual[:1] or [key for key, value in content.items() if getattr(value, "ndim", 0) >= 3]
    if not keys:
        raise ValueError(f"none of its arrays ({listing(content)}) is [frames, joints, 3]. Name one with data.column")
    for key in keys:
        value, name = content[key], file.name if len(keys) == 1 else f"{file.name}, {key}"
        if isinstance(value, dict):
            yield from _by_subject_and_action(name, value, fields)
        elif "clip_offsets" in content:
            yield from _make_clips(name, _split_at(value, content["clip_offsets"]), fields)
        elif isinstance(value, list) or value.ndim == 4:
            yield from _make_clips(name, list(value), fields)
        else:
            yield make_clip(name, value, fields)


def _prediction_as_clips(content: Fields) -> dict[str, Any]:
    """What `hfgen predict` wrote: a clip for each future, after the observed frames. 0.1.0 wrote no trajectories."""
    count = len(content["futures"])
    parts = []
    for poses, path in (("observed", "observed_trajectory"), ("futures", "trajectory")):
        relative = np.insert(content[poses], 0, 0, axis=-2)
        positions = relative + content.get(path, content["root"])[..., None, :]
        parts.append(np.broadcast_to(positions, (count, *positions.shape[-3:])))
    names, parents = [content.get("root_name", "root"), *content["joint_names"]], [-1, *(content["parents"] + 1)]
    stated = {"joint_names": names, "parents": parents, "unit": "m", "fps": content["fps"]}
    return stated | {"positions": np.concatenate(parts, axis=1), "up_axis": content["up_axis"]}


def named_fields(content: Fields, settings: MotionDataSettings, where: str) -> dict[str, Any]:
    """The entries that describe the clips, under our names for them."""
    by_name = {plain(key): value for key, value in content.items()}
    fields = {field: by_name[name] for field, names in _SYNONYMS.items() for name in names[::-1] if name in by_name}
    if settings.label_column:
        fields["label"] = content[find_column(list(content), settings.label_column, "data.label_column", where)]
    return fields


def make_clip(name: str, positions: Any, fields: Fields) -> Clip | Broken:
    try:
        return _clip(name, positions, {field: value for field, value in fields.items() if value is not None})
    except (ValueError, TypeError) as error:
        return Broken(name, str(error))


def _clip(name: str, positions: Any, fields: Fields) -> Clip:
    if not isinstance(positions, np.ndarray) or positions.dtype.kind not in "fiu":
        raise ValueError("it holds no array of numbers")
    if positions.ndim == 2 and positions.shape[1] > 3 and positions.shape[1] % 3 == 0:
        positions = positions.reshape(len(positions), positions.shape[1] // 3, 3)
    if positions.ndim != 3 or positions.shape[2] != 3 or not positions.size:
        raise ValueError(f"its positions are {list(positions.shape)}, and should be [frames, joints, 3]")
    skeleton = None
    if "parents" in fields:
        names = [_text(joint) for joint in fields["joint_names"]] if "joint_names" in fields else None
        skeleton = Skeleton.of([int(parent) for parent in fields["parents"]], names)
        positions = positions[:, columns_of(skeleton, positions.shape[1])]
    texts = {key: _text(value) for key, value in fields.items() if key not in ("parents", "joint_names")}
    fps, unit = (float(metres(texts[key])) if key in texts else None for key in ("fps", "unit"))
    up_axis = axis_name(texts.get("up_axis"))
    if up_axis not in (None, *AXES) or not all(0 < value < 10_000 for value in (fps, unit) if value is not None):
        raise ValueError(f"its fps ({fps}), unit ({unit}) or up_axis ({up_axis}) is impossible")
    origin: dict[str, Any] = {key: texts.get(key) for key in ("subject", "label", "split")}
    return Clip(name, positions.astype(np.float32), skeleton, fps, unit, up_axis, **origin)


def _text(value: Any) -> str:
    value = value.item() if isinstance(value, np.ndarray | np.generic) else value
    if isinstance(value, list | dict):
        raise ValueError("it has a list where it should have a name or a number")
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def _load_arrays(file: File) -> dict[str, Any]:
    with file.buffered(2**22) as stream:
        if suffix_of(file.name) == "npy":
            value = read_npy(stream)
            return value if isinstance(value, dict) else {"positions": value}
        with zipfile.ZipFile(stream) as archive:
            members = [entry for entry in archive.infolist() if entry.filename.endswith(".npy")]
            if sum(entry.file_size for entry in members) > MAX_BYTES:
                raise ValueError(f"it unpacks to over {MAX_BYTES >> 30} GiB")
            return {entry.filename.removesuffix(".npy"): read_npy(archive.open(entry)) for entry in members}


def _split_at(positions: np.ndarray, offsets: np.ndarray) -> list[np.ndarray]:
    if len(offsets) < 2 or offsets[0] != 0 or offsets[-1] != len(positions) or (np.diff(offsets) < 0).any():
        raise ValueError(f"its clip_offsets should rise from 0 to {len(positions)}, the number of its frames")
    return [positions[start:stop] for start, stop in pairwise(offsets)]


def _make_clips(name: str, arrays: list[Any], fields: Fields) -> Iterator[Clip | Broken]:
    """A clip of each array. A field has one value for all clips, or one for each."""
    lists = {
        key: value
        for key, value in fields.items()
        if key not in ("parents", "joint_names") and (isinstance(value, list) or np.size(value) > 1)
    }
    for key, values in lists.items():
        if len(values) != len(arrays):
            raise ValueError(f"it has {len(arrays)} clips, but {len(values)} values of {key}")
    for index, positions in enumerate(arrays):
        own = {**fields, **{key: values[index] for key, values in lists.items()}}
        yield make_clip(f"{name}, {_text(own.get('name', index))}", positions, own)


def _by_subject_and_action(name: str, subjects: Fields, fields: Fields) -> Iterator[Clip | Broken]:
    """VideoPose3D's layout. With 32 joints it is Human3.6M, and gets that dataset's usual protocol."""
    for subject, actions in subjects.items():
        for action, positions in actions.items():
            word = re.split(r"[\s_]", action)[0]
            origin = {"subject": subject, "label": _H36M_CLASSES.get(word, word)}
            clip = make_clip(f"{name}, {subject} {action}", positions, {**fields, **origin})
            if isinstance(clip, Broken) or clip.positions.shape[1] != 32 or clip.skeleton:
                yield clip
            elif (subject, action) != ("S11", "Directions"):  # corrupt in the original release
                skeleton, split = SKELETONS["h36m"], "test" if subject in ("S9", "S11") else "train"
                kept = clip.positions[:, columns_of(skeleton, 32)]
                yield replace(clip, positions=kept, skeleton=skeleton, fps=50.0, unit=1.0, up_axis="z", split=split)


def read_table(file: File, settings: MotionDataSettings) -> Iterator[Clip | Broken]:
    table = _load_table(file)
    column = _positions_column(table.schema, settings, file.name)
    columns = named_fields({name: name for name in table.column_names if name != column}, settings, file.name)
    classes = class_names(table.schema)
    for row in range(len(table)):
        fields = {}
        for field, source in columns.items():
            value, names = table[source][row].as_py(), classes.get(source, [])
            fields[field] = names[value] if isinstance(value, int) and 0 <= value < len(names) else value
        name = f"{file.name}, {fields.get('name') or f'row {row}'}"
        positions = nested_array(table[column], row)
        yield Broken(name, "its frames differ in size") if positions is None else make_clip(name, positions, fields)


def _load_table(file: File) -> pa.Table:
    with file.buffered(2**22) as stream:
        if suffix_of(file.name) == "parquet":
            return pq.ParquetFile(stream).read()
        content = stream.read()
    if suffix_of(file.name) == "jsonl":
        lines = pa.BufferReader(decode_text(content, file.name).encode())
        return pyarrow.json.read_json(lines, pyarrow.json.ReadOptions(block_size=2**28))
    table = (pa.ipc.open_file if content.startswith(b"ARROW1") else pa.ipc.open_stream)(content).read_all()
    table.validate(full=True)
    return table


def _positions_column(schema: pa.Schema, settings: MotionDataSettings, where: str) -> str:
    if settings.column:
        return find_column(schema.names, settings.column, "data.column", where)
    nested = [field.name for field in schema if nesting(field.type) >= 2]
    chosen = [name for name in nested if plain(name) in POSITIONS] or nested
    if len(chosen) != 1:
        choices = listing(chosen or schema.names, 20)
        raise ValueError(f"it should have one column of [frames, joints, 3]. Set data.column to one of {choices}")
    return chosen[0]
