import sys
import time

import torch
from transformers import LlamaConfig, LlamaForCausalLM

torch.set_num_threads(1)
torch.manual_seed(0)
SECONDS = float(sys.argv[1]) if len(sys.argv) > 1 else 12

model = LlamaForCausalLM(
    LlamaConfig(
        vocab_size=4000,
        hidden_size=768,
        intermediate_size=2048,
        num_hidden_layers=3,
        num_attention_heads=12,
        num_key_value_heads=4,
    )
).eval()
produced = 0
with torch.inference_mode():
    step, start = 0, time.perf_counter()
    while time.perf_counter() - start < SECONDS:
        step += 1
        if produced % 40 == 0:
            ids, past = torch.randint(4000, (8, 6)), None
        out = model(input_ids=ids, past_key_values=past, use_cache=True, logits_to_keep=1)
        ids, past = out.logits[:, -1].argmax(-1, keepdim=True), out.past_key_values
        produced += 1
    print(f"{step} steps, {1000 * (time.perf_counter() - start) / step:.1f} ms/step")
