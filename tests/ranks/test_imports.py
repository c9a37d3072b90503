"""Hugging Face's Llama and Mixtral, in fused and stacked weights under tensor parallelism."""

import re

import numpy as np
import pytest
from job import RANK, SIZE, WORLD, line
from torch_job import device_mesh, gloo

import hpcshard as hs

pytestmark = [pytest.mark.peer, pytest.mark.filterwarnings("ignore")]

WORDS, HEAD, LAYERS, CHOSEN = 17, 4, 2, 2
HEADS, WIDTH, HIDDEN, EXPERTS = 2 * SIZE, 4 * SIZE, 3 * SIZE, SIZE + 1
TEXT = [3, 1, 4, 1, 5, 9, 2, 6]


@pytest.fixture(scope="module")
def torch():
    with gloo() as torch:
        yield torch


def published(torch, folder, name, kv_heads, **more):
    """Have transformers write a model's folder, and return its logits."""
    logits = None
    if RANK == 0:
        import transformers

        config = getattr(transformers, f"{name}Config")(
            vocab_size=WORDS,
            hidden_size=WIDTH,
            intermediate_size=HIDDEN,
            num_hidden_layers=LAYERS,
            num_attention_heads=HEADS,
            num_key_value_heads=kv_heads,
            head_dim=HEAD,
            rms_norm_eps=1e-5,
            rope_parameters={"rope_type": "default", "rope_theta": 100.0},
            **more,
        )
        torch.manual_seed(0)
        model = getattr(transformers, f"{name}ForCausalLM")(config).eval()
        for weight in model.parameters():
            weight.data.normal_(std=0.5)
        model.save_pretrained(folder, max_shard_size="8KB")
        logits = model(torch.tensor([TEXT])).logits[0].detach()
    return WORLD.bcast(logits)


def renaming(kv_heads):
    q, kv = HEADS * HEAD, kv_heads * HEAD
    rows = {"q": np.s_[:q], "k": np.s_[q : q + kv], "v": np.s_[q + kv :]}
    halves = dict.fromkeys(["gate", "w1"], np.s_[:HIDDEN]) | dict.fromkeys(
        ["up", "w3"], np.s_[HIDDEN:]
    )

    def rename(path):
        if found := re.fullmatch(r"(.*)\.self_attn\.([qkv])_proj\.weight", path):
            return f"{found[1]}.qkv", rows[found[2]]
        if found := re.fullmatch(r"(.*)\.mlp\.(gate|up)_proj\.weight", path):
            return f"{found[1]}.gate_up", halves[found[2]]
        if found := re.fullmatch(r"(.*)\.block_sparse_moe\.experts\.(\d+)\.(w.)\.weight", path):
            layer, expert, which = found[1], int(found[2]), found[3]
            if which == "w2":
                return f"{layer}.down", expert
            return f"{layer}.gate_up", (expert, halves[which])
        return path.replace("mlp.down_proj.weight", "down")

    return rename


def logits_of(torch, weights, experts=None):
    """Run the model on this rank's heads, and its hidden units or its experts."""
    F = torch.nn.functional

    def norm(x, name):
        return F.rms_norm(x, [WIDTH], weights[f"{name}.weight"], 1e-5)

    def total(x):
        hs.all_reduce(x)
        return x

    def rotated(x):
        angles = torch.arange(len(TEXT))[:, None] * 100 ** -(torch.arange(0, HEAD, 2) / HEAD)
        z = torch.complex(*x.chunk(2, -1)) * torch.exp(1j * angles)
        return torch.cat([z.real, z.imag], -1)

    def feed(x, gate_up, down):
        gate, up = (x @ gate_up.T).chunk(2, -1)
        return (F.silu(gate) * up) @ down.T

    x = weights["model.embed_tokens.weight"][TEXT]
    for layer in (f"model.layers.{k}" for k in range(LAYERS)):
        heads = norm(x, f"{layer}.input_layernorm") @ weights[f"{layer}.qkv"].T
        heads = heads.unflatten(1, (-1, HEAD)).transpose(0, 1)
        q, (k, v) = heads[: HEADS // SIZE], heads[HEADS // SIZE :].chunk(2)
        mixed = F.scaled_dot_product_attention(
            rotated(q), rotated(k), v, is_causal=True, enable_gqa=True
        )
        out = weights[f"{layer}.self_attn.o_proj.weight"]
        x = x + total(mixed.transpose(0, 1).flatten(1) @ out.T)
        h = norm(x, f"{layer}.post_attention_layernorm")
        gate_up, down = weights[f"{layer}.gate_up"], weights[f"{layer}.down"]
        if experts is None:
            x = x + total(feed(h, gate_up, down))
            continue
        best = (scores := h @ weights[f"{layer}.block_sparse_moe.gate.weight"].T).topk(CHOSEN)
        shares = torch.zeros_like(scores).scatter(1, best.indices, best.values.softmax(1))
        terms = (shares[:, [e]] * feed(h, gate_up[k], down[k]) for k, e in enumerate(experts))
        x = x + total(sum(terms, torch.zeros_like(x)))
    return norm(x, "model.norm") @ weights["lm_head.weight"].T


def loaded(torch, folder, kv_heads, make, layer):
    """Make the targets of a model, whose layers also have those given, and fill them."""
    q, kv = HEADS * HEAD, kv_heads * HEAD
    layer = {
        "qkv": ((q + 2 * kv, WIDTH), hs.Shard(0, sections=[q, kv, kv])),
        "self_attn.o_proj.weight": ((WIDTH, q), hs.Shard(1)),
        "input_layernorm.weight": ((WIDTH,), hs.Replicate()),
        "post_attention_layernorm.weight": ((WIDTH,), hs.Replicate()),
        **layer,
    }
    state = {f"model.layers.{n}.{k}": make(*v) for n in range(LAYERS) for k, v in layer.items()}
    state["model.norm.weight"] = torch.empty(WIDTH)
    state |= {f"{k}.weight": torch.empty(WORDS, WIDTH) for k in ("model.embed_tokens", "lm_head")}
    return hs.load_into(folder, state, rename=renaming(kv_heads), strict="targets")


def as_dist_tensor(shape, placement):
    return hs.empty(shape, line(), [placement], device="cpu")


def parts(state):
    return {k: x.to_torch() if isinstance(x, hs.DistTensor) else x for k, x in state.items()}


DENSE = {
    "gate_up": ((2 * HIDDEN, WIDTH), hs.Shard(0, sections=[HIDDEN] * 2)),
    "down": ((WIDTH, HIDDEN), hs.Shard(1)),
}


def test_llama_with_grouped_queries_in_fused_weights(torch, shared):
    expected = published(torch, shared, "Llama", SIZE)
    state = loaded(torch, shared, SIZE, as_dist_tensor, DENSE)
    torch.testing.assert_close(logits_of(torch, parts(state)), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["Llama", "Mixtral", "Mixtral by expert"])
def test_into_dtensors(torch, shared, name):
    from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
    from torch.distributed.tensor.placement_types import _StridedShard

    mesh = device_mesh(list(range(SIZE)), "tp")

    def make(shape, ours):
        theirs = Shard(ours.dim) if ours.is_shard() else Replicate()
        if ours.is_shard() and ours.sections:
            theirs = _StridedShard(ours.dim, split_factor=len(ours.sections))
        return distribute_tensor(torch.full(shape, torch.nan), mesh, [theirs], src_data_rank=None)

    layer, experts, more = DENSE, None, {}
    if name != "Llama":
        more = {"num_local_experts": EXPERTS, "num_experts_per_tok": CHOSEN}
        more["experts_implementation"] = "eager"  # the default needs aligned sizes
        experts, cuts = range(EXPERTS), (hs.Shard(1, sections=[HIDDEN] * 2), hs.Shard(2))
        if name == "Mixtral by expert":  # as torch cuts, the last ranks get none
            experts, cuts = experts[2 * RANK : 2 * RANK + 2], [hs.Shard(0)] * 2
        layer = {
            "gate_up": ((EXPERTS, 2 * HIDDEN, WIDTH), cuts[0]),
            "down": ((EXPERTS, WIDTH, HIDDEN), cuts[1]),
            "block_sparse_moe.gate.weight": ((EXPERTS, WIDTH), hs.Replicate()),
        }
    expected = published(torch, shared, name.split()[0], HEADS, **more)
    state = loaded(torch, shared, HEADS, make, layer)
    local = {k: x.to_local() if isinstance(x, DTensor) else x for k, x in state.items()}
    torch.testing.assert_close(logits_of(torch, local, experts), expected, rtol=1e-4, atol=1e-4)
