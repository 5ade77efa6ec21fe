"""Trains a LoRA adapter data-parallel. N ranks give the losses of one with N times the batch.

    mpirun -n 2 python -m mpi4py train_mpi.py --data chats.jsonl -o tuned

`-m mpi4py` ends every rank if one fails. Each rank needs the model and the whole of the data.
"""

import argparse
import os

import numpy as np
import opdock
from mpi4py import MPI


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Trains a LoRA adapter on every MPI rank.")
    parser.add_argument("-m", "--model", default=opdock.DEFAULT_MODEL)
    parser.add_argument("--data", required=True, help="text or JSON Lines")
    parser.add_argument("-o", "--output", required=True, help="the adapter's folder")
    parser.add_argument("--steps", type=int, help="default: one pass")
    parser.add_argument("--batch", type=int, default=2, help="sequences in a step, on each rank")
    parser.add_argument("--seq", type=int, default=256, help="tokens in a sequence")
    parser.add_argument("--lr", type=float, default=2e-4)
    return parser.parse_args()


def own_workspace(machine: MPI.Comm) -> opdock.Workspace:
    """The ranks on one machine share out its GPUs, or else its cores."""
    cores = min(len(os.sched_getaffinity(0)), (os.cpu_count() or 1) // machine.size)
    registry = opdock.Registry(threads=max(1, cores))
    gpus = [x.id for x in opdock.Workspace(registry).devices() if x.kind == "discrete-gpu"]
    own = [gpus[machine.rank % len(gpus)]] if gpus else []
    return opdock.Workspace(registry, devices=[*own, "cpu"])


def sum_gradients(tune: opdock.FineTune, world: MPI.Comm) -> None:
    """Replaces each gradient by its sum over the ranks, in one message."""
    gradients = {name: tensor.numpy() for name, tensor in tune.read_gradients().items()}
    flat = np.concatenate(list(gradients.values()), axis=None)
    world.Allreduce(MPI.IN_PLACE, flat)
    parts = np.split(flat, np.cumsum([x.size for x in gradients.values()])[:-1])
    pairs = zip(gradients.items(), parts, strict=True)
    tune.write_gradients({name: part.reshape(old.shape) for (name, old), part in pairs})


def main() -> None:
    args, world = arguments(), MPI.COMM_WORLD
    # Every rank has the same seed, and so the same first adapter and the same order of the data.
    tune = opdock.FineTune(
        args.model,
        args.data,
        workspace=own_workspace(world.Split_type(MPI.COMM_TYPE_SHARED)),
        shard=(world.rank, world.size),
        steps=args.steps,
        batch=args.batch,
        seq=args.seq,
        lr=args.lr,
    )
    for number in range(1, tune.steps + 1):
        # A shard divides by the scored tokens of all the ranks, so sums are right and means are not.
        loss = world.allreduce(tune.backward())
        sum_gradients(tune, world)
        step = tune.update(loss)
        if world.rank == 0:
            print(f"step {number} loss {step.loss:.6f} tokens {step.tokens}", flush=True)
    if world.rank == 0:
        tune.save(args.output)


if __name__ == "__main__":
    main()
