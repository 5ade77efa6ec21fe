"""The examples run, and two MPI ranks give the losses of one process with twice the batch."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np

import opdock
from common import ROOT, TINY, write_records

EXAMPLES = ROOT / "examples/python"


def output(*command: object) -> str:
    words = [str(word) for word in command]
    return subprocess.run(words, check=True, text=True, stdout=subprocess.PIPE, timeout=300).stdout


def test_the_tour() -> None:
    text = output(sys.executable, EXAMPLES / "tour.py")
    assert "cpu:0" in text and "in place: True" in text
    assert text.endswith("The capital of France is Paris.\n")


def test_two_ranks_give_the_losses_of_one_process_with_twice_the_batch(
    cpu: opdock.Workspace, tmp_path: Path
) -> None:
    data = write_records(tmp_path / "data.jsonl", 14)
    mpirun = shutil.which("mpirun", path=Path(sys.executable).parent) or "mpirun"
    script = [sys.executable, "-m", "mpi4py", EXAMPLES / "train_mpi.py", "-m", TINY, "--data", data]
    flags = ["-o", tmp_path / "two", "--batch", 2, "--seq", 16, "--steps", 12, "--lr", 0.01]
    lines = [line.split() for line in output(mpirun, "-n", 2, *script, *flags).splitlines()]
    two = [float(words[3]) for words in lines]

    tune = opdock.FineTune(TINY, data, workspace=cpu, batch=4, seq=16, steps=12, lr=0.01)
    steps = [tune.update(tune.backward()) for _ in range(tune.steps)]
    tune.save(tmp_path / "one")
    one = [step.loss for step in steps]
    print(f"two ranks {two}\none process {np.round(one, 6).tolist()}")
    np.testing.assert_allclose(two, one, atol=1e-4)
    assert [int(words[5]) for words in lines] == [step.tokens for step in steps]
    assert one[-1] < one[0] - 1

    models = [opdock.Model(TINY, workspace=cpu, lora=tmp_path / name) for name in ["one", "two"]]
    first, second = (model.logits([1, 17, 5, 29]).numpy() for model in models)
    np.testing.assert_allclose(first, second, atol=0.02)
