"""Mutations of our own files, for the parsers that we wrote. Each is read or refused, in bounded memory and time.

HFGEN_FUZZ_ROUNDS sets the number of mutations for each parser, for a longer run.
"""

import gzip
import io
import os
import random
import signal
import struct
import sys
import tarfile
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pytest

from hfgen import HfgenError
from hfgen.data.scan import Scan
from hfgen.data.unpickling import read_npy
from support.data import dataset, image, put, table, webdataset, write_tar
from support.motion import bvh, motion

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="limits the address space as Linux does")

ROUNDS = int(os.environ.get("HFGEN_FUZZ_ROUNDS", "100"))
SECONDS, MORE_BYTES = 20, 2**30
EXTREMES = [
    b"\0",
    b"\xff",
    b"\x7f",
    b"\xff" * 4,
    b"\xff\xff\xff\x7f",
    b"\0" * 8,
    b"\xff" * 8,
    b"99999999999",
    b"-1",
    b"nan",
]


def mutated(content, rng):
    content = bytearray(content)
    for _ in range(rng.choice([1, 1, 2, 5])):
        if not content:
            break
        place = rng.randrange(min(len(content), rng.choice([16, 160, 1024, len(content), len(content)])))
        other, length = rng.randrange(len(content)), rng.choice([1, 4, 32, 512])
        match rng.randrange(7):
            case 0 | 1:
                content[place] ^= 1 << rng.randrange(8)
            case 2 | 3:
                extreme = rng.choice(EXTREMES)
                content[place : place + len(extreme)] = extreme
            case 4:
                del content[place : place + length]
            case 5:
                content[place:place] = content[other : other + length]
            case 6:
                del content[other:]
    return bytes(content)


@pytest.mark.parametrize("size", [-512, -1024, 2**40, 2**80])
@pytest.mark.parametrize("kind", [tarfile.REGTYPE, tarfile.XHDTYPE, tarfile.GNUTYPE_LONGNAME])
def test_a_tar_header_with_an_impossible_size_is_refused(kind, size):
    header = tarfile.TarInfo("1.png")
    header.type, header.size = kind, size
    path = put("0.tar", tarfile.TarInfo("0.png").tobuf() + header.tobuf(tarfile.GNU_FORMAT) + bytes(10_240))
    with limited(), pytest.raises(HfgenError):
        read_images(path)


def with_checksums(content):
    """A tar file whose changed headers are valid again, so that the parser goes on to their fields."""
    content = bytearray(content)
    for start in range(0, len(content) - 511, 512):
        if content[start + 257 : start + 262] == b"ustar":
            content[start + 148 : start + 156] = (
                b"%06o\0 " % tarfile.calc_chksums(bytes(content[start : start + 512]))[0]
            )
    return bytes(content)


class TookTooLong(BaseException):
    """Not an Exception, which the readers would take for damage."""


@contextmanager
def limited():
    import resource

    def stop(*_):
        raise TookTooLong

    limits, handler = resource.getrlimit(resource.RLIMIT_AS), signal.signal(signal.SIGVTALRM, stop)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + MORE_BYTES, limits[1]))
    signal.setitimer(signal.ITIMER_VIRTUAL, SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        resource.setrlimit(resource.RLIMIT_AS, limits)
        signal.signal(signal.SIGVTALRM, handler)


IMAGES = np.stack([image(number) for number in range(6)])


def idx():
    put("data/train-labels-idx1-ubyte", struct.pack(">II", 0x801, 6) + bytes([0, 1, 2] * 2))
    return struct.pack(">4I", 0x803, *IMAGES.shape) + IMAGES.tobytes()


def tar():
    return write_tar("own.tar", webdataset(range(6), prefix="long/" * 25)).read_bytes()


def arrow(writer):
    rows = table(range(6))
    with writer(sink := io.BytesIO(), rows.schema) as file:
        file.write_table(rows, max_chunksize=2)
    return sink.getvalue()


def pickled():
    clips = {"S1": {"walk": np.random.default_rng(0).normal(size=(8, 2, 3)).astype(np.float32)}}
    np.save(buffer := io.BytesIO(), np.array(clips, object))
    return buffer.getvalue()


def read_images(path):
    list(Scan(dataset(path, workers=0)).checked())


def read_motion(path):
    motion(path, observed_frames=3, future_frames=4)


def read_pickle(path):
    with Path(path).open("rb") as stream:
        try:
            read_npy(stream)
        except MemoryError:
            raise
        except Exception as error:  # as its callers do, which add the file's name
            raise HfgenError(str(error)) from None


PARSERS = {
    "idx": ("train-images-idx3-ubyte", idx, bytes, read_images),
    "gzipped idx": ("train-images-idx3-ubyte.gz", idx, gzip.compress, read_images),
    "tar": ("0.tar", tar, bytes, read_images),
    "tar headers": ("0.tar", tar, with_checksums, read_images),
    "gzipped tar": ("0.tar.gz", tar, lambda content: gzip.compress(with_checksums(content)), read_images),
    "arrow stream": ("0.arrow", lambda: arrow(pa.ipc.new_stream), bytes, read_images),
    "arrow file": ("0.arrow", lambda: arrow(pa.ipc.new_file), bytes, read_images),
    "bvh": ("0.bvh", lambda: bvh()[0].encode(), bytes, read_motion),
    "pickle": ("0.npy", pickled, bytes, read_pickle),
}


@pytest.mark.parametrize("parser", PARSERS)
def test_a_mutated_file_is_read_or_refused(parser):
    name, make, finish, read = PARSERS[parser]
    content, outcomes = make(), Counter()
    read(put(f"data/{name}", finish(content)))
    for seed in range(ROUNDS):
        path = put(f"data/{name}", finish(mutated(content, random.Random(seed))))
        try:
            with limited():
                read(path)
            outcomes["read"] += 1
        except HfgenError:
            outcomes["refused"] += 1
        except BaseException as error:
            error.add_note(f"with the seed {seed}")
            raise
    assert outcomes["read"] and outcomes["refused"]
