"""What only real processes can show. They talk over loopback alone."""

import json
import os
import socket
import subprocess
import sys
import time

import pytest
import torch

import pyg_sets
from pyg_sets.cli import main
from pyg_sets.training import checkpoints, evaluate
from tests.training.samples import SMALL_ARGUMENTS, assert_same_weights, write_clouds

# Each process records its own weights and scores, and whether it built the cache.
SCRIPT = """
import json, os, signal, sys
import torch
from lightning.pytorch.callbacks import LambdaCallback
from pyg_sets.datasets import cache
from pyg_sets.training import evaluate, train

rank, write = os.environ.get("LOCAL_RANK", "0"), cache._write
cache._write = lambda *args: (open(f"built{rank}", "w").close(), write(*args))

def interrupt(trainer, module, *_):
    if rank == "1" and module.schedule.step == 4:
        os.kill(os.getpid(), signal.SIGINT)

small = {"local_channels": [8], "global_channels": [16], "head_channels": [16]}
options = {"model": "pointnet_vanilla", "model_options": small}
options |= {"batch_size": 4, "val_fraction": 0.25, "pictures": False}
if "LOCAL_WORLD_SIZE" in os.environ:
    run = train("scans", out="run", epochs=3, **options)
    try:
        stop = LambdaCallback(on_after_backward=interrupt)
        train("scans", out="broken", epochs=3, callbacks=[stop], **options)
    except KeyboardInterrupt:
        open(f"stopped{rank}", "w").close()
    train(out="broken", resume=True, pictures=False)
else:
    run = train("scans", out="run", minutes=0.005, processes=2, **options)
torch.save(run.model.state_dict(), f"weights{rank}")
json.dump(evaluate(run.model, run.data.test, batch_size=2), open(f"scores{rank}", "w"))
"""


@pytest.fixture(autouse=True)
def _with_scans(tmp_path, monkeypatch):
    write_clouds(tmp_path / "scans")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYG_SETS_CACHE", str(tmp_path / "cache"))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def test_resume_after_kill_9(tmp_path):
    arguments = ["train", "scans", "--epochs=25", "--batch-size=8", "--no-pictures"]
    arguments += SMALL_ARGUMENTS
    environment = os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    command = [sys.executable, "-m", "pyg_sets", *arguments, "--out=killed"]
    with subprocess.Popen(command, env=environment) as process:
        while not (tmp_path / "killed/checkpoint.pt").exists():
            assert process.poll() is None
            time.sleep(0.005)
        process.kill()
    assert not checkpoints.saved_run(tmp_path / "killed/checkpoint.pt")["finished"]
    assert main(["train", "--resume", "--out=killed", "--no-pictures"]) == 0
    assert main([*arguments, "--out=whole"]) == 0
    assert_same_weights(pyg_sets.load("killed"), pyg_sets.load("whole"))


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
@pytest.mark.parametrize("launcher", ["torchrun", "lightning"])
def test_two_processes(launcher, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    port, command = free_port(), [sys.executable, "script.py"]
    if launcher == "torchrun":
        address = ["--master-addr=127.0.0.1", f"--master-port={port}"]
        command[1:1] = ["-m", "torch.distributed.run", "--nproc-per-node=2", *address]
    environment = os.environ | {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": port,
        "GLOO_SOCKET_IFNAME": "lo",
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
    }
    subprocess.run(command, env=environment, check=True, timeout=600)

    model = pyg_sets.load("run")
    alone = evaluate(model, "scans")
    for rank in range(2):
        torch.testing.assert_close(torch.load(f"weights{rank}"), model.state_dict(), rtol=0, atol=0)
        scores = json.loads((tmp_path / f"scores{rank}").read_text())
        assert scores["confusion"] == alone["confusion"] and sum(map(sum, alone["confusion"])) == 9
        assert scores["loss"] == pytest.approx(alone["loss"])
    assert len(list(tmp_path.glob("built*"))) == 1
    if launcher == "torchrun":
        assert len(list(tmp_path.glob("stopped*"))) == 2
        assert_same_weights(pyg_sets.load("broken"), model)
