"""Train a two-layer network with data and tensor parallelism, and evaluate it on other ranks.

    mpiexec -n 5 python jobs/train.py out/train --dp 2 --tp 2 --steps 30
    mpiexec -n 5 python jobs/train.py out/train --dp 1 --tp 3 --steps 60

The first dp * tp ranks train, and the rest evaluate. Every rank runs the same lines: on tensors of
the other mesh they do nothing. The job resumes from its directory, on any mesh. It saves after each
evaluation and every half hour, and keeps the newest checkpoints and the one that evaluated best.
"""

import argparse

import numpy as np

import hpcshard as hs

R, S0, S1 = hs.Replicate(), hs.Shard(0), hs.Shard(1)
SHAPES = {"up": (10, 31), "down": (31, 3)}
BATCH, RATE, BETA1, BETA2 = 50, 0.02, 0.9, 0.999

# Over (dp, tp). The hidden units are split over tp. Adam also splits what it keeps over dp.
WORKING = {"up": [R, S1], "down": [R, S0]}
SHARDED = {"up": [S0, S1], "down": [S1, S0]}

Weights = dict[str, hs.DistTensor]


def normal(
    shape: tuple[int, ...], mesh: hs.ProcessMesh, placements: list, seed: int
) -> hs.DistTensor:
    return hs.random(shape, mesh, placements, seed=seed, distribution="normal", dtype="float64")


def batch(mesh: hs.ProcessMesh, seed: int) -> tuple[hs.DistTensor, hs.DistTensor]:
    """Draw inputs, split over the first mesh dimension, and the outputs of a fixed function."""
    inputs = normal((BATCH, SHAPES["up"][0]), mesh, [S0], seed)
    return inputs, np.sin(inputs @ normal((SHAPES["up"][0], SHAPES["down"][1]), mesh, [], 0) / 3)


def forward(
    weights: Weights, inputs: hs.DistTensor, targets: hs.DistTensor
) -> tuple[hs.DistTensor, hs.DistTensor]:
    hidden = np.tanh(inputs @ weights["up"])
    return hidden, hs.matmul(hidden, weights["down"], placements=[S0]) - targets


def train_step(state: dict, mesh: hs.ProcessMesh) -> hs.DistTensor:
    """Take one step of Adam, and return the loss before it."""
    step = state["step"] = state["step"] + 1
    weights = hs.reshard_many(state["weights"], {name: (mesh, WORKING[name]) for name in SHAPES})
    inputs, targets = batch(mesh, seed=100 + step)
    hidden, error = forward(weights, inputs, targets)

    slope = error * (2 / (BATCH * error.shape[1]))
    gradients = {
        "down": hidden.T @ slope,
        "up": inputs.T @ (slope @ weights["down"].T * (1 - hidden**2)),
    }
    # They are Partial over dp, so this is a reduce-scatter.
    gradients = hs.reshard_many(gradients, {name: (mesh, SHARDED[name]) for name in SHAPES})
    for name, gradient in gradients.items():
        mean, square = state["mean"][name], state["square"][name]
        mean += (1 - BETA1) * (gradient - mean)
        square += (1 - BETA2) * (gradient**2 - square)
        scale = np.sqrt(square / (1 - BETA2**step)) + 1e-8
        state["weights"][name] -= RATE * mean / (1 - BETA1**step) / scale
    return (error**2).mean()


def evaluate(weights: Weights, mesh: hs.ProcessMesh) -> hs.DistTensor:
    """Send the weights to the evaluating ranks, and return the loss on a fixed batch."""
    _, error = forward(
        hs.reshard_many(weights, dict.fromkeys(SHAPES, (mesh, [R]))), *batch(mesh, seed=99)
    )
    return (error**2).mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory")
    parser.add_argument("--dp", type=int, default=2)
    parser.add_argument("--tp", type=int, default=2)
    parser.add_argument("--steps", type=int, default=60)
    args = parser.parse_args()
    if hs.get_world_size() <= args.dp * args.tp:
        parser.error(f"{args.dp * args.tp} ranks train, and at least one more has to evaluate")
    trainers = hs.create_mesh({"dp": args.dp, "tp": args.tp})
    evaluators = hs.ProcessMesh(range(trainers.size, hs.get_world_size()), ["dp"])

    weights = {
        name: normal(shape, trainers, SHARDED[name], seed) / shape[0] ** 0.5
        for seed, (name, shape) in enumerate(SHAPES.items(), start=1)
    }
    state = {"weights": weights, "step": 0}
    state |= {moment: {name: 0 * w for name, w in weights.items()} for moment in ("mean", "square")}
    manager = hs.CheckpointManager(args.directory, interval=1800, keep_best=1)
    manager.restore(into=state)

    while state["step"] < args.steps and not manager.stop_reason:
        loss, metric = train_step(state, trainers), None
        if state["step"] % 10 == 0:
            metric = evaluate(state["weights"], evaluators)
            report(state["step"], "training", loss)
            report(state["step"], "evaluation", metric)
        if manager.should_save() or metric is not None or state["step"] == args.steps:
            manager.save(state["step"], state, metric=metric)


def report(step: int, kind: str, loss: hs.DistTensor) -> None:
    if hs.get_rank(loss.mesh) == 0:
        print(f"step {step}: {kind} loss {loss.item():.12f}\n", end="", flush=True)


if __name__ == "__main__":
    main()
