import os
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from hfgen import HfgenError
from hfgen.belfusion.data.dataset import open_motion
from hfgen.config.schema import dump, validate
from hfgen.config.settings import DataSettings, Settings
from hfgen.data import selection
from hfgen.data.opening import open_dataset
from hfgen.data.scan import Scan
from hfgen.diffusionpde.data.dataset import open_fields
from hfgen.diffusionpde.data.settings import FieldDataSettings
from support.data import dataset, encode, image, numbers, put, table, webdataset, write_parquet, write_tar
from support.motion import motion, save, walk


def files(root, ids):
    for number in ids:
        put(f"{root}/{'ab'[number % 2]}/{number:05d}.png", encode(image(number)))


def array(root, ids):
    Path(root).mkdir()
    np.savez(f"{root}/data.npz", images=np.stack([image(number) for number in ids]))


def parquet(root, ids):
    Path(root).mkdir()
    pq.write_table(table(ids), f"{root}/train-of-{len(ids)}.parquet", row_group_size=16)


def tar(root, ids):
    write_tar(f"{root}/0.tar", webdataset(ids))


def field_stack(root, ids):
    Path(root).mkdir()
    np.savez(f"{root}/data.npz", u=np.stack([image(number) for number in ids]).astype(np.float32))


def field_files(root, ids):
    Path(root).mkdir()
    for number in ids:
        np.save(f"{root}/{number}.npy", image(number).astype(np.float32))


WRITERS = [files, array, parquet, tar, field_stack, field_files]


def written(write, root, ids, like=None, **settings):
    """The dataset of these samples. With `like`, it is opened as a run that began on that dataset would open it."""
    write(root, list(ids))
    kind, opening = (FieldDataSettings, open_fields) if "field" in write.__name__ else (DataSettings, open_dataset)
    return opening(like.settings.model_copy(update={"source": root}) if like else kind(source=root, **settings))


def members(data):
    samples = np.concatenate([batch for batch, _ in Scan(data)])
    return set(numbers(samples if data.holds_pixels else samples.transpose(0, 2, 3, 1)))


@pytest.mark.parametrize("write", WRITERS)
@pytest.mark.parametrize("settings", [{"validation": 0.2}, {"validation": 20, "subset": 50}])
def test_no_sample_changes_sides_when_others_come_and_go_and_the_data_moves(write, settings):
    before = written(write, "data", range(20, 120), **settings)
    trained, held_out = members(before), members(before.validation)
    assert (len(trained), len(held_out), trained & held_out) == (settings.get("subset", 80), 20, set())
    gone = {*sorted(held_out)[:5], *sorted(trained)[:5]}
    after = written(write, "moved", sorted(set(range(150)) - gone), like=before)
    assert members(after.validation) & set(range(20, 120)) == held_out - gone
    assert not members(after) & held_out
    after.check_changed()


def test_one_more_image_changes_a_subset_by_at_most_one():
    first, second = (members(written(files, f"from{start}", range(start, 100), subset=30)) for start in (1, 0))
    assert len(first) == len(second) == 30 and len(first - second) <= 1


def test_an_image_keeps_its_side_when_it_is_renamed_or_relabelled():
    before = written(files, "data", range(60), validation=20)
    held_out = members(before.validation)
    for number in range(0, 30, 2):
        Path(f"data/a/{number:05d}.png").rename(f"data/b/new-{number}.png")
    assert members(open_dataset(before.settings).validation) == held_out


def test_identical_images_still_give_the_count_that_is_asked_for():
    assert written(array, "data", [1] * 20, validation=5).validation.info.count == 5


def test_large_data_goes_by_path_or_else_by_position_and_then_refuses_a_change(monkeypatch):
    monkeypatch.setattr(selection, "SMALL_ON_DISK", 0)
    before = written(files, "data", range(1, 60), validation=20)
    after = written(files, "moved", range(60), like=before)
    assert before.settings.select_by == "path" and members(after.validation) - {0} == members(before.validation)
    with pytest.raises(HfgenError, match="Restore the data"):
        written(parquet, "shards", range(60), validation=20).check_changed()


def test_a_split_whose_held_out_samples_are_all_gone_is_refused():
    before = written(files, "data", range(30), validation=3)
    with pytest.raises(HfgenError, match="no longer has"):
        written(files, "rest", members(before), like=before)


@pytest.mark.parametrize("change", [{"data.validation": 0.5}, {"data.source": "other"}])
def test_a_runs_config_with_another_share_or_source_is_split_anew(change):
    recorded = dump(Settings(data=written(files, "data", range(40), validation=4).settings))
    files("other", range(100, 300))
    assert open_dataset(validate(Settings, recorded, change).data).validation.info.count == (
        20 if "data.validation" in change else 4
    )


def clip(seed):
    return walk(0, 80) * (1 + seed / 100)


@pytest.mark.parametrize("name", ["{}_1", "7_{}", "take{}"], ids=["subjects", "one subject", "unknown subjects"])
def test_no_clip_changes_sides_when_others_come_and_the_data_moves(name):
    for seed in range(10, 20):
        save(f"clips/{name.format(seed)}.npz", clip(seed))
    before = motion("clips", validation=0.3)
    shutil.move("clips", "moved")
    for seed in range(1, 6):
        save(f"moved/{seed}_2.npz", clip(seed))
    after = open_motion(before.settings.model_copy(update={"source": "moved"}))
    held_out = [[clip.name for clip in data.validation.origins] for data in (before, after)]
    assert held_out[0] == held_out[1] and len(held_out[0]) == 3


def test_nameless_clips_of_one_file_are_known_by_their_content():
    before = motion(save("a.npz", np.stack([clip(seed) for seed in range(1, 11)])), validation=0.3)
    save("a.npz", np.stack([clip(seed) for seed in range(11)]))
    np.testing.assert_array_equal(
        open_motion(before.settings).validation.windows.positions, before.validation.windows.positions
    )


@pytest.mark.parametrize("write", WRITERS)
def test_the_digest_follows_the_content_and_not_the_place(write):
    digest = (data := written(write, "data", range(30))).digest()
    for path in Path(shutil.copytree("data", "copy")).rglob("*"):
        os.utime(path, (1, 1))
    opening = open_dataset if data.holds_pixels else open_fields
    assert opening(data.settings.model_copy(update={"source": "copy"})).digest() == digest
    assert written(write, "replaced", range(300, 330)).digest() != digest
    assert written(write, "one", [*range(29), 35]).digest() != digest


def test_the_digest_follows_labels_and_motion():
    relabelled = write_parquet("other", [30], label=lambda number: (number + (number == 7)) % 3)
    assert dataset(write_parquet("data", [30])).digest() != dataset(relabelled).digest()
    first, copy, other = (
        motion(save(f"{name}/a.npz", clip(seed))).digest() for name, seed in zip("abc", (0, 0, 1), strict=True)
    )
    assert first == copy != other


def test_the_digest_reads_a_bounded_number_of_files_and_still_sees_every_size(monkeypatch):
    monkeypatch.setattr(selection, "DIGEST_FILES", 10)
    data, read, fetch = written(files, "data", range(100)), [], selection.fetch
    monkeypatch.setattr(selection, "fetch", lambda record: read.append(record.name) or fetch(record))
    digest = data.digest()
    assert len(read) == 10 and "a/00002.png" not in read
    put("data/a/00002.png", encode(np.zeros((8, 8), np.uint8)))
    assert data.digest() != digest
