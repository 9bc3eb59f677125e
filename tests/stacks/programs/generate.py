"""Greedy text generation. An argument names a pretrained model."""

import sys

import torch
import transformers

torch.set_num_threads(1)
transformers.set_seed(0)
if sys.argv[1:]:
    model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
else:
    config = transformers.GPT2Config(
        vocab_size=500, n_embd=256, n_layer=3, n_head=2, bos_token_id=0, eos_token_id=0
    )
    model = transformers.GPT2LMHeadModel(config).eval()
prompt = torch.randint(1, 500, (16, 8))
print(model.generate(prompt, min_new_tokens=12, max_new_tokens=12, do_sample=False, pad_token_id=0).tolist())
