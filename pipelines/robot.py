"""Learns chunks of actions from a LeRobot dataset. Stop it, and it goes on from other hosts.

hostglobal launch --hosts 4 pipelines/robot.py out/robot --steps 200
hostglobal launch --hosts 2 --devices 2 pipelines/robot.py out/robot --steps 400

Without --data it records a dataset of its own, in which an arm moves to a light. Only the camera
shows where that is, so the loss falls only if each row comes with its own episode's pictures.
"""

import argparse
import hashlib
import json
from pathlib import Path

import av
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pyarrow as pa
from jax.experimental.multihost_utils import sync_global_devices
from pyarrow import parquet
from tqdm import tqdm

import hostglobal as hg

CAMERA = "observation.images.top"
STATE = "observation.state"
CHUNK = 8  # the actions that are predicted at once
SIDE = 8  # of the pictures that the model sees
OPTIMIZER = optax.adam(3e-3)
STATISTICS = ["min", "max", "mean", "std"]


def record(folder, episodes=48, length=16, fps=10):
    """Writes a made-up dataset, in LeRobot's version 2.1."""
    for name in ("meta", "data", "videos"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)
    listed = []
    for episode in range(episodes):
        start, light = rng.uniform(-0.8, 0.8, (2, 2))
        steps = np.arange(length)
        states = light + (start - light) * 0.8 ** steps[:, None]
        actions = 0.2 * (light - states)
        rows = {
            STATE: list(states),
            "action": list(actions),
            "timestamp": steps / fps,
            "frame_index": steps,
            "episode_index": np.full(length, episode),
            "index": episode * length + steps,
            "task_index": np.zeros(length, int),
        }
        parquet.write_table(pa.table(rows), folder / f"data/{episode}.parquet")
        film(folder / f"videos/{episode}.mp4", light, states, fps)

        stats = {"action": {name: getattr(actions, name)(0).tolist() for name in STATISTICS}}
        stats["action"]["count"] = [length]
        listed.append(json.dumps({"episode_index": episode, "length": length, "stats": stats}))

    for name in ("episodes", "episodes_stats"):
        (folder / f"meta/{name}.jsonl").write_text("\n".join(listed))
    (folder / "meta/tasks.jsonl").write_text('{"task_index": 0, "task": "move to the light"}')
    features = {name: {"dtype": str(np.asarray(values).dtype)} for name, values in rows.items()}
    info = {
        "codebase_version": "v2.1",
        "fps": fps,
        "chunks_size": 1000,
        "data_path": "data/{episode_index}.parquet",
        "video_path": "videos/{episode_index}.mp4",
        "features": features | {CAMERA: {"dtype": "video", "shape": [32, 32, 3]}},
    }
    (folder / "meta/info.json").write_text(json.dumps(info))


def film(path, light, states, fps):
    """Writes a video in which the light is a red glow, and the arm a green one."""
    pixel_places = np.moveaxis(np.mgrid[-1:1:32j, -1:1:32j], 0, -1)
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", fps, {"g": "4"}, width=32, height=32)
        for state in states:
            pixels = np.zeros((32, 32, 3), np.uint8)
            for channel, place in enumerate([light, state]):
                pixels[..., channel] = 255 * np.exp(-4 * ((pixel_places - place) ** 2).sum(-1))
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        container.mux(stream.encode())


def make_loader(path, camera, mesh):
    columns = ["episode_index", camera, STATE, "action"]
    frames = hg.sources.lerobot(path, columns=columns, size=SIDE)
    chunks = frames.windows({"action": range(CHUNK)}, by="episode_index", edge="pad")
    mean = frames.stats["action"]["mean"]
    std = frames.stats["action"]["std"] + 1e-6

    # The picture stays lazy, so the loader decodes it later, and only on the host that holds it.
    def prepare(example, rng):
        return {
            "picture": example[camera],
            "state": example[STATE],
            "actions": ((example["action"] - mean) / std).astype(np.float32),
            "is_pad": example["action_is_pad"],
        }

    loader = hg.Loader(
        chunks,
        batch_size=32,
        mesh=mesh,
        shuffle=True,
        epochs=None,
        transform=prepare,
        read_threads=2,
    )
    return loader, len(frames[0][STATE]), len(mean)


def new_model(state_size, action_size):
    rng = np.random.default_rng(0)
    weights = {
        "hidden": rng.normal(0, 0.1, (SIDE * SIDE * 3 + state_size, 64)).astype(np.float32),
        "output": np.zeros((64, CHUNK * action_size), np.float32),
    }
    return {"weights": weights, "optimizer": OPTIMIZER.init(weights)}


@jax.jit
def train_step(model, batch):
    def mean_loss(weights):
        pixels = batch["picture"].reshape(len(batch["state"]), -1) / 255
        hidden = jnp.tanh(jnp.concatenate([pixels, batch["state"]], 1) @ weights["hidden"])
        predicted = (hidden @ weights["output"]).reshape(batch["actions"].shape)
        errors = ((predicted - batch["actions"]) ** 2).mean(-1)
        # Actions past an episode's end only repeat its last one, and are no targets.
        return errors.mean(where=~batch["is_pad"])

    loss, grad = jax.value_and_grad(mean_loss)(model["weights"])
    updates, optimizer = OPTIMIZER.update(grad, model["optimizer"])
    return {"weights": optax.apply_updates(model["weights"], updates), "optimizer": optimizer}, loss


def digest_of(batch):
    """A digest by which to compare runs. Every host must call it."""
    leaves = jax.tree.leaves(hg.to_numpy(batch))
    return hashlib.sha256(b"".join(leaf.tobytes() for leaf in leaves)).hexdigest()[:16]


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path, help="for checkpoints, shared by the hosts")
    parser.add_argument("--data", help="a LeRobot dataset: a folder, or a URL")
    parser.add_argument("--camera", default=CAMERA)
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--save-every", type=int, default=100)
    parser.add_argument("--log", action="store_true", help="print a digest of every batch")
    args = parser.parse_args()

    if not jax.distributed.is_initialized():  # `hostglobal launch` has done it; a cluster has not
        jax.distributed.initialize()
    is_leader = jax.process_index() == 0
    made_up = args.folder / "dataset"
    if is_leader and not args.data and not (made_up / "meta/info.json").exists():
        record(made_up)
    sync_global_devices("recorded")

    mesh = hg.make_mesh({"data": -1})
    loader, state_size, action_size = make_loader(args.data or made_up, args.camera, mesh)
    model = jax.device_put(new_model(state_size, action_size), jax.NamedSharding(mesh, jax.P()))

    checkpoints = (args.folder / "checkpoints").resolve()
    with ocp.CheckpointManager(checkpoints) as manager, hg.fail_together():
        done = manager.latest_step() or 0
        if done:
            items = ocp.args.Composite(
                model=ocp.args.StandardRestore(model), loader=hg.checkpoint.Restore(loader)
            )
            model = manager.restore(done, args=items)["model"]

        steps = range(done + 1, args.steps + 1)
        for step in tqdm(steps, initial=done, total=args.steps, disable=args.log or not is_leader):
            batch = next(loader)
            model, loss = jax.block_until_ready(train_step(model, batch))
            digest = digest_of(batch) if args.log else "-"
            if is_leader and (args.log or step % args.save_every == 0):
                tqdm.write(f"step {step} batch {digest} loss {float(loss):.6f}")
            if step % args.save_every == 0:
                items = ocp.args.Composite(
                    model=ocp.args.StandardSave(model), loader=hg.checkpoint.Save(loader)
                )
                manager.save(step, args=items)


if __name__ == "__main__":
    main()
