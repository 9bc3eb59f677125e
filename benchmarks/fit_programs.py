"""fit_programs.py MODEL [batch=N] [length=N] [dtype=NAME] [checkpoint=GLOB] [optimizer=NAME] [shards=N]
[device=NAME]

A few steps of one model, with the change that `opscope fit` is asked to predict really made.
"""

import fnmatch
import functools
import sys

import torch
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

NAME, OPTIONS = sys.argv[1], dict(word.split("=") for word in sys.argv[2:])
BATCH, LENGTH = int(OPTIONS.get("batch", 2)), int(OPTIONS.get("length", 160))
DEVICE = OPTIONS.get("device", "cpu")
LLAMA = {"vocab_size": 2000, "hidden_size": 192, "intermediate_size": 512, "num_hidden_layers": 4}


class LowRank(nn.Module):
    def __init__(self, frozen: nn.Linear) -> None:
        super().__init__()
        self.frozen = frozen
        self.down = nn.Linear(frozen.in_features, 8, bias=False)
        self.up = nn.Linear(8, frozen.out_features, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.frozen(x) + 2 * self.up(self.down(x))


def llama() -> nn.Module:
    config = transformers.LlamaConfig(**LLAMA, num_attention_heads=4, use_cache=NAME == "generation")
    return transformers.LlamaForCausalLM(config)


def build() -> nn.Module:
    if NAME == "gpt2":
        sizes = {"vocab_size": 2048, "n_embd": 256, "n_layer": 6, "n_head": 4, "n_positions": 512}
        return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, use_cache=False))
    if NAME == "vit":
        sizes = {
            "hidden_size": 192,
            "intermediate_size": 768,
            "num_hidden_layers": 6,
            "num_attention_heads": 3,
        }
        config = transformers.ViTConfig(**sizes, image_size=128, patch_size=8, num_labels=10)
        return transformers.ViTForImageClassification(config)
    if NAME == "resnet":
        sizes = {"embedding_size": 32, "hidden_sizes": [32, 64, 128, 256], "depths": [2, 2, 2, 2]}
        return transformers.ResNetForImageClassification(
            transformers.ResNetConfig(**sizes, layer_type="basic", num_labels=10)
        )
    model = llama().requires_grad_(False)
    for block in model.model.layers:
        attention = block.self_attn
        attention.q_proj, attention.v_proj = LowRank(attention.q_proj), LowRank(attention.v_proj)
    return model


def matching(model: nn.Module, pattern: str) -> list[nn.Module]:
    named = model.named_modules()
    return [
        own for name, own in named if fnmatch.fnmatch(name, pattern) and name.count(".") == pattern.count(".")
    ]


def train() -> None:
    model = build().train().to(DEVICE)
    for block in matching(model, OPTIONS.get("checkpoint", "-")):
        block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
    if "shards" in OPTIONS:
        from torch.distributed.fsdp import fully_shard

        torch.distributed.init_process_group("gloo")
        for unit in [*matching(model, OPTIONS["blocks"]), model]:
            fully_shard(unit)
    kind = {"adamw": torch.optim.AdamW, "sgd": torch.optim.SGD}[OPTIONS.get("optimizer", "adamw")]
    optimizer = kind([own for own in model.parameters() if own.requires_grad], 1e-4)
    for _ in range(3):
        if NAME in ("vit", "resnet"):
            side = 128 if NAME == "vit" else 256
            inputs, labels = torch.randn(BATCH, 3, side, side), torch.randint(10, (BATCH,))
        else:
            inputs = labels = torch.randint(2000, (BATCH, LENGTH))
        with torch.autocast(DEVICE, torch.bfloat16, enabled="dtype" in OPTIONS):
            loss = model(inputs.to(DEVICE), labels=labels.to(DEVICE)).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


torch.set_num_threads(1)
torch.manual_seed(0)
if NAME == "generation":
    prompts = torch.randint(3, 2000, (BATCH, LENGTH)).to(DEVICE)
    llama().eval().to(DEVICE).generate(
        prompts, attention_mask=torch.ones_like(prompts), min_new_tokens=24, max_new_tokens=24, pad_token_id=0
    )
else:
    train()
if DEVICE == "cuda":
    print(torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved())
