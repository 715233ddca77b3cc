"""One person under the common naming schemes, as BVH rigs in centimetres with y up."""

import numpy as np

from hfgen.belfusion.data.bvh import Joint, Rig, write_bvh
from support.data import put

SCHEMES = {  # the spine from the hips on; the neck and the head; an arm from its collar on; a leg
    "cmu": ("Hips Spine Spine1", "Neck1 Head", "- {S}Arm {S}ForeArm {S}Hand", "{S}UpLeg {S}Leg {S}Foot {S}ToeBase"),
    "mixamo": (
        "Hips Spine Spine1 Spine2",
        "Neck Head",
        "{S}Shoulder {S}Arm {S}ForeArm {S}Hand",
        "{S}UpLeg {S}Leg {S}Foot {S}ToeBase",
    ),
    "lafan1": (
        "Hips Spine Spine1 Spine2",
        "Neck Head",
        "{S}Shoulder {S}Arm {S}ForeArm {S}Hand",
        "{S}UpLeg {S}Leg {S}Foot {S}Toe",
    ),
    "smpl": (
        "pelvis spine1 spine2 spine3",
        "neck head",
        "{s}_collar {s}_shoulder {s}_elbow {s}_wrist",
        "{s}_hip {s}_knee {s}_ankle {s}_foot",
    ),
    "unreal": (
        "pelvis spine_01 spine_02 spine_03 spine_04 spine_05",
        "neck_01 neck_02 head",
        "clavicle_{l} upperarm_{l} lowerarm_{l} hand_{l}",
        "thigh_{l} calf_{l} foot_{l} ball_{l}",
    ),
}
TURNING = ["zrotation", "yrotation", "xrotation"]
MOVING = ["xposition", "yposition", "zposition", *TURNING]


def person(scheme, frames=60, fps=30):
    """A walk whose limbs move alike under every scheme. The heading turns, and the path is straight."""
    (spine, neck, arm, leg), joints, curves = (part.split() for part in SCHEMES[scheme]), [], {}
    time = np.arange(frames) / fps

    def add(name, parent, offset, channels=TURNING, **angles):
        joints.append(Joint(("mixamorig:" if scheme == "mixamo" else "") + name, parent, list(offset), channels))
        curves.update({(len(joints) - 1, channel): values for channel, values in angles.items()})
        return len(joints) - 1

    def end(parent, offset):
        offset = (0, 0, 0) if scheme in ("lafan1", "smpl") else offset
        joints.append(Joint(f"{joints[parent].name}_End", parent, list(offset), is_end_site=True))

    floor = add("root", -1, (0, 0, 0), MOVING, zposition=100 * time) if scheme == "unreal" else -1
    travel = {"zposition": 100 * time * (floor < 0), "yposition": 95 + 2 * np.sin(12 * time)}
    hips = chest = add(spine[0], floor, (0, 95, 0), MOVING, yrotation=70 * time, xrotation=3 + 0 * time, **travel)
    sides = [(1, {"S": "Left", "s": "left", "l": "l"}), (-1, {"S": "Right", "s": "right", "l": "r"})]
    for sign, words in sides:
        names, swing = [name.format(**words) for name in leg], sign * np.sin(6 * time)
        thigh = add(names[0], hips, (9 * sign, -6, 0), xrotation=25 * swing - 10, yrotation=15 * np.sin(4 * time))
        knee = add(names[1], thigh, (0, -42, 0), xrotation=35 + 30 * sign * np.cos(6 * time))
        end(add(names[3], add(names[2], knee, (0, -41, 0), xrotation=10 * swing), (0, -5, 13)), (0, 0, 5))
    for name in spine[1:]:
        chest = add(name, chest, (0, 33 / len(spine[1:]), 0))
    head = chest
    for name in neck:
        head = add(name, head, (0, 26 / len(neck), 0))
    end(head, (0, 13, 0))
    for sign, words in sides:
        names, swing = [name.format(**words) for name in arm], sign * np.sin(6 * time)
        collar, share = (chest, 1) if names[0] == "-" else (add(names[0], chest, (9 * sign, 5, 0)), 0.5)
        shoulder = add(names[1], collar, (18 * sign * share, 10 * share, 0), zrotation=-60 * sign, yrotation=25 * swing)
        elbow = add(names[2], shoulder, (28 * sign, 0, 0), yrotation=-sign * (40 + 25 * swing))
        hand = add(names[3], elbow, (25 * sign, 0, 0), xrotation=20 * swing)
        for index, finger in enumerate(("Thumb", "Index", "Pinky") if scheme in ("mixamo", "unreal") else ()):
            end(add(f"{names[3]}{finger}1", hand, (8 * sign, 0, 2 - 2 * index), zrotation=30 * swing), (3 * sign, 0, 0))
        if joints[-1].parent == elbow:
            end(hand, (0, 0, 0))
        if scheme == "unreal":
            end(add(f"lowerarm_twist_01_{words['l']}", elbow, (14 * sign, 0, 0)), (sign, 0, 0))
    if scheme == "unreal":
        targets = add("ik_foot_root", floor, (0, 0, 0))
        for sign, words in sides:
            end(add(f"ik_foot_{words['l']}", targets, (9 * sign, 8, 0)), (0, 0, 1))
    columns = [(index, channel) for index, joint in enumerate(joints) for channel in joint.channels]
    return Rig(joints, np.stack([curves.get(column, 0) + 0 * time for column in columns], axis=1), fps)


def save_person(scheme, **options):
    return put(f"{scheme}.bvh", write_bvh(person(scheme, **options)))
