"""Lay GPT-2's weights out for tensor parallelism, save them, and restore them for another degree.

    mpiexec -n 2 python jobs/gpt2.py out/gpt2.h5 --weights model.safetensors
    mpiexec -n 3 python jobs/gpt2.py out/gpt2.h5

Either way it runs the first block on the shards, and compares that with the unsharded block. The
number of ranks has to divide the number of heads.
"""

import argparse
import sys
from pathlib import Path
from typing import Any

import numpy as np

import hpcshard as hs

HEAD, TOKENS = 64, 16


def placements(path: str, info: Any) -> list[hs.Shard]:
    """Split heads and hidden units. Q, K and V are fused, so each is split on its own."""
    if ".c_attn." in path:
        return [hs.Shard(-1, sections=[info.shape[-1] // 3] * 3)]
    if ".c_fc." in path:
        return [hs.Shard(-1)]
    if path.endswith(("c_proj.weight", "wte.weight")):
        return [hs.Shard(0)]
    return []


def attend(qkv: np.ndarray) -> np.ndarray:
    """Causal attention, for whichever heads are in a plain array of (tokens, Q | K | V)."""
    q, k, v = (qkv.reshape(len(qkv), 3, -1, HEAD)[:, part].transpose(1, 0, 2) for part in range(3))
    future = np.triu(np.ones_like(q[0] @ k[0].T), 1)
    scores = q @ k.transpose(0, 2, 1) / HEAD**0.5 - 1e30 * future
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    mixed = weights / weights.sum(axis=-1, keepdims=True) @ v
    return mixed.transpose(1, 0, 2).reshape(len(qkv), -1)


def block(x: Any, w: dict[str, Any], attention: Any, total: Any) -> Any:
    """One transformer block, for plain arrays and for distributed tensors alike."""

    def norm(x: Any, name: str) -> Any:
        centred = x - x.mean(-1, keepdims=True)
        deviation = np.sqrt((centred**2).mean(-1, keepdims=True) + 1e-5)
        return centred / deviation * w[f"{name}.weight"] + w[f"{name}.bias"]

    heads = attention(norm(x, "ln_1") @ w["attn.c_attn.weight"] + w["attn.c_attn.bias"])
    x = x + total(heads @ w["attn.c_proj.weight"]) + w["attn.c_proj.bias"]
    h = norm(x, "ln_2") @ w["mlp.c_fc.weight"] + w["mlp.c_fc.bias"]
    gelu = 0.5 * h * (1 + np.tanh((2 / np.pi) ** 0.5 * (h + 0.044715 * h**3)))
    return x + total(gelu @ w["mlp.c_proj.weight"]) + w["mlp.c_proj.bias"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--weights", metavar="FILE", help="safetensors to lay out and save first")
    args = parser.parse_args()
    mesh = hs.create_mesh({"tp": -1})
    if args.weights:
        args.checkpoint.parent.mkdir(parents=True, exist_ok=True)
        hs.save(args.checkpoint, hs.load(args.weights, mesh, placements))

    def first_block(*rule: Any, **options: Any) -> dict[str, hs.DistTensor]:
        weights = hs.load(args.checkpoint, mesh, *rule, keys=["*h.0.*"], **options)
        return {name.partition("h.0.")[2]: x for name, x in weights.items()}

    shards = first_block()
    width = shards["ln_1.weight"].shape[0]
    if width // HEAD % mesh.size:
        parser.error(f"{mesh.size} ranks cannot share {width // HEAD} heads")
    x = hs.random((TOKENS, width), mesh, [], seed=0, distribution="normal")
    attention = hs.shard_op(attend, mesh, None, [hs.Shard(1)], out_shapes=x.shape)
    sharded = block(x, shards, attention, lambda terms: hs.reshard(terms, mesh, [hs.Replicate()]))

    whole = {name: w.local for name, w in first_block([hs.Replicate()], device="cpu").items()}
    expected = block(x.to("cpu").local, whole, attend, lambda product: product)
    error = abs(sharded.to("cpu").local - expected).max() / abs(expected).max()
    if hs.get_rank() == 0:
        qkv = shards["attn.c_attn.weight"]
        print(f"QKV weight {qkv.layout}, {qkv.local.shape} on each rank")
        print(f"relative difference from the unsharded block: {error:.1e}")
    sys.exit(int(not error < 1e-5))


if __name__ == "__main__":
    main()
