"""What the joints of a rig are: which make up the body, which way is up, and which stand for those of another rig."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from hfgen.belfusion.data.skeleton import AXES, Skeleton, plain_name
from hfgen.errors import UserError, did_you_mean, listing

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_HELPER_WORDS = {
    *("ik", "pole", "target", "effector", "ctrl", "control", "twist", "roll"),
    *("prop", "weapon", "socket", "attach", "camera", "interaction", "mass"),
}
_WRIST, _ANKLE = "hand|wrist", "foot|ankle"
_ENDS = ("head", "left wrist", "right wrist", "left toe", "right toe")


def helpers(skeleton: Skeleton) -> set[int]:
    """The joints that steer a rig or its skin, by their names. A word that most names have says nothing."""
    words = [set(map(str.lower, _WORD.findall(name.rpartition(":")[2]))) & _HELPER_WORDS for name in skeleton.names]
    counts = Counter(word for own in words for word in own)
    return {joint for joint, own in enumerate(words) if any(2 * counts[word] <= len(words) for word in own)}


def body(skeleton: Skeleton) -> list[int]:
    """The hips and the joints below them, without helpers and fingers. A root on the floor is not among them."""
    left_out = helpers(skeleton)
    for wrist in _pair(skeleton, _WRIST):
        fingers = skeleton.below(wrist)
        if len(fingers) > 1 and len(skeleton.above(wrist)) > 1:
            left_out.update(fingers)
    ends = [joint for pair in skeleton.sides for joint in pair] if _pair(skeleton, _ANKLE) else skeleton.leaves
    ends = [joint for joint in (*ends, *_heads(skeleton)) if joint not in left_out]
    hips = skeleton.meeting_point(ends) if len(ends) > 1 else skeleton.order[0]
    hips = hips if skeleton.children[hips] else skeleton.order[0]
    return [hips, *sorted(set(skeleton.below(hips)) - left_out)]


def moving_parts(skeleton: Skeleton, positions: np.ndarray) -> list[int]:
    """The body, without the joints that coincide with their parent."""
    (hips, *others), lengths = body(skeleton), skeleton.bone_lengths(positions)
    return [hips, *(joint for joint in others if lengths[joint] > 1e-4 * lengths[others].max())]


def feet(skeleton: Skeleton) -> list[int]:
    """The ankles and what is below them; none if no joints are named so."""
    return [joint for ankle in _pair(skeleton, _ANKLE) for joint in (ankle, *skeleton.below(ankle))]


def _pair(skeleton: Skeleton, pattern: str) -> tuple[int, ...]:
    """The left and right joint nearest to the root with such a name."""
    left_out = helpers(skeleton)
    named = (pair for pair in skeleton.sides if re.search(pattern, plain_name(skeleton.names[pair[0]])))
    return next((pair for pair in named if pair[0] not in left_out), ())


def _heads(skeleton: Skeleton) -> list[int]:
    return [joint for joint in skeleton.order if "head" in plain_name(skeleton.names[joint])]


def landmarks(skeleton: Skeleton, usable: Iterable[int]) -> dict[str, int]:
    """A person's main joints among `usable`; none for any other figure.

    Rigs disagree on what a shoulder, a leg or Spine1 is, so only wrists, ankles and the head are found by name.
    """
    usable = set(usable)
    found: dict[str, int] = {}
    for pattern, roles in ((_WRIST, ("wrist", "elbow", "shoulder")), (_ANKLE, ("ankle", "knee", "hip"))):
        for side, end in zip(("left", "right"), _pair(skeleton, pattern), strict=False):
            limb = [end, *(joint for joint in skeleton.above(end) if joint in usable)]
            found |= {f"{side} {role}": joint for role, joint in zip(roles, limb, strict=False)}
    if len(set(found.values())) < 12:
        return {}
    found["hips"] = skeleton.meeting_point(found.values())
    found["chest"] = skeleton.meeting_point([found["left shoulder"], found["right shoulder"]])
    for side in ("left", "right"):
        foot = [joint for joint in skeleton.below(found[f"{side} ankle"]) if joint in usable]
        toes = [joint for joint in foot if re.search("toe|ball", plain_name(skeleton.names[joint]))] or foot
        found |= {f"{side} toe": toes[0]} if toes else {}
    heads = _heads(skeleton)
    return found | {"head": heads[0]} if heads else found


class Link(NamedTuple):
    """Where a joint lies on another rig: `share` of the way from `start` to `end`. Above 1, it lies beyond."""

    start: int
    end: int
    share: float = 1.0


def linked(positions: np.ndarray, links: Sequence[Link]) -> np.ndarray:
    starts, ends, shares = (list(values) for values in zip(*links, strict=True))
    beyond = np.array(shares, positions.dtype)[:, None] - 1
    return positions[:, ends] + beyond * (positions[:, ends] - positions[:, starts])


def map_joints(
    wanted: Skeleton, rig: Skeleton, positions: np.ndarray, given: dict[int, int], guess: bool
) -> list[Link]:
    """Each of the `wanted` joints on `rig`: as `given`, or by name, or with `guess` by its place in the body."""
    by_name = {joint: rig.find(name) for joint, name in enumerate(wanted.names)}
    named = {joint: own for joint, own in by_name.items() if own is not None}
    if guess:
        named.setdefault(0, body(rig)[0])
    links = {joint: Link(own, own) for joint, own in (named | given).items()}
    is_whole = len(links) == len(wanted) and not _moved(wanted, rig, links)
    if guess and not is_whole and (roles := landmarks(wanted, set(range(len(wanted))) - helpers(wanted))):
        usable = moving_parts(rig, positions)
        own_roles = landmarks(rig, usable)
        known = {joint: own for joint, own in named.items() if joint in roles.values() or not own_roles}
        known |= {roles[role]: own for role, own in own_roles.items() if role in roles} | given
        links |= _tips(wanted, rig, known, roles, usable, positions) | _filled(wanted, rig, known, roles, usable)
    if missing := [name for joint, name in enumerate(wanted.names) if joint not in links]:
        raise ValueError(
            f"it lacks the joints {listing(missing, 12)}; it has {listing(rig.names, 12)}. "
            f"Name its own as in data.joint_map={missing[0]}=NAME"
        )
    if moved := _moved(wanted, rig, links):
        raise ValueError(f"it has another skeleton, in which the joints {listing(moved)} have other parents")
    return [links[joint] for joint in range(len(wanted))]


def stated_joints(wanted: Skeleton, rig: Skeleton, joint_map: Sequence[str]) -> dict[int, int]:
    """What `data.joint_map` says. A rig that lacks any of its joints is another one, and gets nothing from it."""
    given = {}
    for name, _, own_name in (entry.partition("=") for entry in joint_map):
        if (joint := wanted.find(name.strip())) is None:
            raise UserError(
                f"data.joint_map: the model has no joint {name}.{did_you_mean(name, wanted.names)} "
                f"Write MODEL_JOINT=FILE_JOINT, with the first among {listing(wanted.names, 100)}."
            )
        given[joint] = rig.find(own_name.strip())
    found = {joint: own for joint, own in given.items() if own is not None}
    return found if found == given else {}


def _moved(wanted: Skeleton, rig: Skeleton, links: dict[int, Link]) -> list[str]:
    """The joints that do not hang from their parent on `rig`, or from it only through another of the joints."""
    real = {link.end: joint for joint, link in links.items() if link.share == 1}
    moved = []
    for joint, link in links.items():
        expected = next((above for above in wanted.above(joint) if links[above].share == 1), None)
        found = next((real[above] for above in rig.above(link.end) if above in real), None)
        if link.share == 1 and (found != expected or real[link.end] != joint):
            moved.append(wanted.names[joint])
    return moved


def _filled(
    wanted: Skeleton, rig: Skeleton, known: dict[int, int], roles: dict[str, int], usable: list[int]
) -> dict[int, Link]:
    """With the joints between the known ones, as in a spine."""
    links = {joint: Link(own, own) for joint, own in known.items()}
    for joint, own in known.items():
        top = next((above for above in wanted.above(joint) if above in known), None)
        if top is None or known[top] not in rig.above(own):
            continue
        between = wanted.between(top, joint)
        chain = [known[top], *(inner for inner in rig.between(known[top], own) if inner in usable), own]
        for index, inner in enumerate(between, 1):
            place = index * (len(chain) - 1) / (len(between) + 1)
            step, share = divmod(int(place + 0.5) if len(chain) - 2 >= len(between) else place, 1)
            start, end = chain[int(step)], chain[int(step) + 1]
            if inner not in roles.values():
                links[inner] = Link(start, end, share) if share else Link(start, start)
    return links


def _tips(
    wanted: Skeleton,
    rig: Skeleton,
    known: dict[int, int],
    roles: dict[str, int],
    usable: list[int],
    positions: np.ndarray,
) -> dict[int, Link]:
    """The joints beyond the head, toes and wrists: the rig's own, and then points in line with its last bone."""
    links = {}
    for joint in (roles[role] for role in _ENDS if roles.get(role) in known):
        own = [tip for tip in _lone_chain(rig, known[joint]) if tip in usable]
        chain = [*[above for above in rig.above(known[joint]) if above in usable][:1], known[joint], *own]
        steps = _unit(np.diff(positions[:, chain[:3]], axis=1))
        if len(chain) > 2 and steps.prod(1).sum(1).mean() < 0.3:  # some exporters point an end site sideways
            chain, own = chain[:2], []
        for index, tip in enumerate(_lone_chain(wanted, joint) if len(chain) > 1 else []):
            beyond = index + 1 - len(own)
            links[tip] = Link(own[index], own[index]) if beyond < 1 else Link(chain[-2], chain[-1], 1 + beyond / 2)
    return links


def _lone_chain(skeleton: Skeleton, joint: int) -> list[int]:
    """What hangs from it, unless that branches: eyes and a jaw are not the top of a head."""
    return [] if skeleton.children[skeleton.first_fork(joint)] else skeleton.below(joint)


class Stance(NamedTuple):
    """Means over some frames of the unit vectors from the hips to the chest and from the feet up the legs."""

    trunk: np.ndarray
    legs: np.ndarray
    alignment: float
    """The mean cosine between the two: about 1 for a person who stands, and 0 on four legs."""


def stance(positions: np.ndarray, skeleton: Skeleton) -> Stance:
    hips, chest = skeleton.trunk
    upper = [chest, *skeleton.below(chest)]
    ends = [joint for joint in skeleton.leaves if joint not in upper]
    paired = {joint for pair in skeleton.sides for joint in pair}
    ends = [joint for joint in ends if joint in paired] or ends  # without a tail
    trunk = legs = _unit(positions[:, chest] - positions[:, hips])
    if len(ends) > 1:
        legs = _unit(positions[:, skeleton.meeting_point(ends)] - np.median(positions[:, ends], axis=1))
    return Stance(trunk.mean(0), legs.mean(0), float((trunk * legs).sum(1).mean()))


def _unit(vectors: np.ndarray) -> np.ndarray:
    vectors = np.nan_to_num(vectors)
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)


def nearest_axis(direction: np.ndarray) -> str:
    return max(AXES, key=lambda axis: float(np.dot(AXES[axis][1], direction)))


def guess_up_axis(clips: Sequence[np.ndarray], skeleton: Skeleton) -> tuple[str, str]:
    """The axis, and what it was told from. Where trunk and legs disagree, the floor decides: it stays level."""
    stances, frames = [stance(clip, skeleton) for clip in clips], [len(clip) for clip in clips]
    trunk, legs, alignment = (np.average(values, axis=0, weights=frames) for values in zip(*stances, strict=True))
    by_trunk, by_legs = nearest_axis(trunk), nearest_axis(legs)
    if by_trunk == by_legs:
        return by_trunk, "trunk"
    unevenness = {
        axis: sum(np.nan_to_num(np.nanstd((clip @ AXES[axis][1]).min(axis=1))) for clip in clips) / len(clips)
        for axis in (by_trunk, by_legs)
    }
    margin = 0.002 * skeleton.reach(skeleton.bone_lengths(clips[0]))
    if 2 * unevenness[by_legs] + margin < unevenness[by_trunk] and alignment < 0.8:
        return by_legs, "legs"
    if 2 * unevenness[by_trunk] + margin < unevenness[by_legs] or alignment > 0.5:
        return by_trunk, "trunk"
    raise UserError(
        f"The figure's trunk points along {by_trunk} and its legs along {by_legs}, as when it sits or has four legs, "
        "so it is not clear which way is up. Set data.up_axis."
    )
