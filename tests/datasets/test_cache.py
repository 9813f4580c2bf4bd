import multiprocessing
import os
import pickle
import time
from pathlib import Path

import numpy as np
import pytest
import torch

from pyg_sets.datasets import open_data, sources


@pytest.fixture
def builds(monkeypatch, tmp_path):
    """Counts, across processes, how often a folder is read."""
    log, write_layout = tmp_path / "builds", sources.write_layout
    log.touch()

    def logged(*args):
        with log.open("a") as file:
            file.write("x")
        return write_layout(*args)

    monkeypatch.setattr(sources, "write_layout", logged)
    return lambda: len(log.read_text())


def cache():
    return Path(os.environ["PYG_SETS_CACHE"])


def test_reused_until_files_or_options_change(clouds, write, builds):
    folder = clouds()
    schema = open_data(folder).schema
    open_data(folder, seed=1), open_data(folder, schema=schema)
    assert builds() == 1
    assert set(open_data(folder, num_points=4).train.sizes) == {4} and builds() == 2

    path = folder / "a" / "0.npy"
    before = path.stat()
    time.sleep(0.01)
    write("data/a/0.npy", np.zeros((10, 3)))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert not open_data(folder, test_fraction=0).train[0].pos.any() and builds() == 3
    assert len(list(cache().glob("*/*/meta.json"))) == 2


def test_holds_no_pickle_and_leaves_the_data_alone(clouds):
    folder = clouds()
    before = sorted(folder.rglob("*"))
    open_data(folder)
    assert sorted(folder.rglob("*")) == before and not list(Path().iterdir())
    assert {path.suffix for path in cache().glob("*/*/*")} == {".bin", ".json"}


def test_a_root_inside_the_data_is_not_taken_for_data(clouds, builds):
    folder = clouds()
    first, second = open_data(folder, root=folder), open_data(folder, root=folder)
    assert first.schema == second.schema and not second.notes and builds() == 1
    assert list(folder.glob("processed/*/*/pos.bin"))


@pytest.mark.parametrize("name", ["meta.json", "pos.bin", "ptr.bin"])
def test_a_damaged_cache_is_rebuilt(clouds, name):
    folder = clouds()
    expected = open_data(folder).test[0].pos
    (path,) = cache().glob(f"*/*/{name}")
    kept = path.read_bytes()[:40]
    path.unlink()
    path.write_bytes(kept)
    assert torch.equal(open_data(folder).test[0].pos, expected)


def test_an_interrupted_build_leaves_nothing(clouds, monkeypatch):
    def interrupted(layout, reading, folder, edit):
        (folder / "pos.bin").touch()
        raise KeyboardInterrupt

    monkeypatch.setattr(sources, "write_layout", interrupted)
    with pytest.raises(KeyboardInterrupt):
        open_data(clouds())
    assert not list(cache().rglob("*.bin"))


def test_works_where_no_cache_can_be_written(clouds, write, monkeypatch):
    blocked = write("file", "")
    monkeypatch.setenv("PYG_SETS_CACHE", str(blocked))
    data = open_data(clouds(), root=blocked)
    folder = data.train._store.folder
    assert len(data.train.batch([0, 1]).y) == 2
    del data
    assert not folder.exists()


def test_one_process_builds_and_the_others_wait(clouds, builds, monkeypatch):
    folder, counted = clouds(), sources.write_layout
    monkeypatch.setattr(sources, "write_layout", lambda *args: time.sleep(0.3) or counted(*args))
    context = multiprocessing.get_context("fork")
    processes = [context.Process(target=open_data, args=(folder,)) for _ in range(3)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0, 0, 0] and builds() == 1


def test_data_is_mapped_and_travels_to_workers_by_name(write, tmp_path):
    write("data/a/0.npy", np.random.default_rng(0).normal(size=(50_000, 3)))
    train = open_data(tmp_path / "data").train
    assert isinstance(train._store.arrays["pos"].base, np.memmap)
    packed = pickle.dumps(train)
    assert len(packed) < 10_000 and torch.equal(pickle.loads(packed)[0].pos, train[0].pos)
