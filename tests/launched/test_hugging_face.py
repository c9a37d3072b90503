"""A real model from the Hugging Face hub, through hpcshard and back into transformers."""

import json

import pytest
from launching import code, succeed

pytestmark = [pytest.mark.peer, pytest.mark.filterwarnings("ignore")]

EXPORT = """
    source, target = sys.argv[1:]
    mesh = hs.create_mesh({"tp": -1})
    rules = {
        "*.c_attn.*": [hs.Shard(-1, sections=[768] * 3, unit=64)],
        "*.c_fc.*": [hs.Shard(-1)],
        "*.weight": [hs.Shard(0)],
    }
    weights = hs.load(source, mesh, rules)
    hs.export(f"{target}/model.safetensors.index.json", weights, max_file_bytes=160_000_000)
    assert "torch" not in sys.modules
"""


def test_transformers_loads_an_export_with_the_same_logits(tmp_path):
    import huggingface_hub
    import torch
    from transformers import AutoModelForCausalLM

    import hpcshard as hs

    files = ["config.json", "model.safetensors"]
    source = huggingface_hub.snapshot_download("distilbert/distilgpt2", allow_patterns=files)
    succeed(3, *code(EXPORT), source, tmp_path)
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    assert len(set(index["weight_map"].values())) > 1
    assert hs.read_metadata(tmp_path).keys() == hs.read_metadata(source).keys()

    original = AutoModelForCausalLM.from_pretrained(source)
    original.config.save_pretrained(tmp_path)
    exported, report = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not report["missing_keys"]
    words = torch.tensor([[464, 2068, 7586, 21831, 18045, 625]])
    assert torch.equal(exported(words).logits, original(words).logits)
