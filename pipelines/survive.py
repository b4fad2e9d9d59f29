"""A supervisor that outlives hosts: it starts the survivors again, from the last checkpoint.

python pipelines/survive.py out/survive --machines 4

Each file in out/survive/machines stands for a machine, and has the id of its host's process. To
lose a machine, delete its file and kill that process. The batches go on as if nothing had happened.

On a cluster, keep `supervise` and `train`, and let `healthy` and `start` ask your scheduler.
"""

import argparse
import os
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp

import hostglobal as hg

BATCH_SIZE = 12  # which 4, 3, 2 and 1 hosts all divide
MOST_FAILURES = 2  # in a row with no machine lost, which points to a bug


def healthy(folder):
    """The machines that can run a host."""
    return sorted((folder / "machines").iterdir())


def start(machines, folder, steps):
    """Runs a host on each machine. If one fails, it ends the others, and raises."""
    hg.testing.run_hosts(train, hosts=len(machines), args=(machines, folder, steps), timeout=None)


def supervise(folder, steps):
    """Starts the job on the healthy machines, again and again, until it ends well."""
    failures = 0
    while True:
        machines = healthy(folder)
        if not machines:
            raise SystemExit("no machine is left")
        # The batch size stays the same, so the number of hosts must divide it.
        count = max(n for n in range(1, len(machines) + 1) if BATCH_SIZE % n == 0)
        print(f"starting {count} hosts", flush=True)
        try:
            start(machines[:count], folder, steps)
            return
        except hg.HostFailedError:
            if healthy(folder) == machines:
                failures += 1
            else:
                failures = 0
            if failures == MOST_FAILURES:
                raise


@jax.jit
def train_step(weights, batch):
    def mean_loss(weights):
        return ((batch["x"] @ weights - batch["y"]) ** 2).mean()

    loss, grad = jax.value_and_grad(mean_loss)(weights)
    return weights - 0.01 * grad, loss


def save(manager, step, weights, loader):
    """Saves the weights and the loader's place together, if the manager finds that it is time."""
    items = ocp.args.Composite(
        model=ocp.args.StandardSave({"weights": weights}),
        data=hg.checkpoint.Save(loader),
    )
    manager.save(step, args=items)


def restore(manager, weights, loader):
    """Returns the latest weights, sharded as these are, and puts the loader at their step."""
    items = ocp.args.Composite(
        model=ocp.args.StandardRestore({"weights": weights}),
        data=hg.checkpoint.Restore(loader),
    )
    return manager.restore(manager.latest_step(), args=items)["model"]["weights"]


def train(machines, folder, steps):
    """One host's program. It need not know how many hosts saved the last checkpoint."""
    machines[jax.process_index()].write_text(str(os.getpid()))
    jax.set_mesh(hg.make_mesh({"data": -1}))
    x = np.random.default_rng(0).normal(size=(1000, 8)).astype(np.float32)
    data = {"id": np.arange(1000), "x": x, "y": x.sum(1)}
    loader = hg.Loader(data, batch_size=BATCH_SIZE, shuffle=True, epochs=None)
    weights = hg.host_to_global_array(np.zeros(8, np.float32), partition="replicated")

    options = ocp.CheckpointManagerOptions(save_interval_steps=20, max_to_keep=2)
    manager = ocp.CheckpointManager(folder / "checkpoints", options=options)
    with manager, hg.fail_together():  # in this order, since the manager waits for peers at its end
        if manager.latest_step() is not None:
            weights = restore(manager, weights, loader)
        for step in range(loader.step, steps):
            batch = next(loader)
            weights, loss = train_step(weights, batch)
            ids = ",".join(map(str, hg.to_numpy(batch["id"])))
            if jax.process_index() == 0:
                print(f"step {step} batch {ids} loss {loss:.6f}")
            save(manager, step, weights, loader)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--machines", type=int, default=4)
    parser.add_argument("--steps", type=int, default=5000)
    args = parser.parse_args()

    (args.folder / "machines").mkdir(parents=True, exist_ok=True)
    for number in range(args.machines):
        (args.folder / "machines" / str(number)).touch()
    supervise(args.folder.absolute(), args.steps)


if __name__ == "__main__":
    main()
