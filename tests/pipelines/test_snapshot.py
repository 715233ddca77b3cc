import io
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

from hfgen import HfgenError
from hfgen.pipelines.convert import convert
from hfgen.pipelines.snapshot import read_snapshot
from support import reference
from support.data import put


class Call:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def nested(payload):
    torch.save(payload, buffer := io.BytesIO(), _use_new_zipfile_serialization=False)
    return Call(torch.storage._load_from_bytes, buffer.getvalue())


@pytest.mark.parametrize("wrap", [lambda call: call, nested])
def test_code_in_a_snapshot_does_not_run(wrap):
    path = put("evil.pkl", pickle.dumps({"ema": wrap(Call(os.mkdir, "ran"))}))
    with pytest.raises(HfgenError, match="Nothing in it ran"):
        read_snapshot(path)
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (pickle.dumps({"ema": Call(os.mkdir, "ran")}), "mkdir, which is not allowed"),
        (pickle.dumps({"ema": np.array([print], dtype=object)}, protocol=4), "NumPy data of type object"),
        ((reference.FOLDER / "ddpmpp_edm.pkl").read_bytes()[:50_000], "truncated"),
        (b"\x89PNG\r\n", "as a network snapshot"),
        (pickle.dumps({"G_ema": 1}), "not a snapshot of EDM, EDM2 or"),
    ],
    ids=["global", "objects", "truncated", "image", "other keys"],
)
def test_other_files_are_refused_with_the_reason(content, reason):
    with pytest.raises(HfgenError, match=reason):
        convert(put("snapshot.pkl", content))
