"""Teach a tiny Llama to prefer sorted numbers with TRL's DPOTrainer."""

import json
import os
import random
import sys
import time
from pathlib import Path

os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HOME"] = os.path.abspath("hf_home")
os.environ["TOKENIZERS_PARALLELISM"] = "false"

import torch
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    LlamaConfig,
    LlamaForCausalLM,
    PreTrainedTokenizerFast,
    PrinterCallback,
    TrainerCallback,
    set_seed,
)
from trl import DPOConfig, DPOTrainer

steps = int(sys.argv[1]) if len(sys.argv) > 1 else 800
torch.set_num_threads(1)
set_seed(0)
ends = []


class Clock(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        ends.append(time.perf_counter())


words = ["<pad>", "<eos>", "<unk>", "sort", ":", *map(str, range(100))]
backend = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, unk_token="<unk>"))
backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
tokenizer = PreTrainedTokenizerFast(
    tokenizer_object=backend, pad_token="<pad>", eos_token="<eos>", unk_token="<unk>"
)

config = LlamaConfig(
    vocab_size=len(words),
    hidden_size=32,
    intermediate_size=64,
    num_hidden_layers=2,
    num_attention_heads=4,
    max_position_embeddings=64,
    pad_token_id=0,
    bos_token_id=None,
    eos_token_id=1,
)
LlamaForCausalLM(config).save_pretrained("base")
tokenizer.save_pretrained("base")


def spell(numbers):
    return "".join(f" {n}" for n in numbers)


def example():
    numbers = random.sample(range(100), random.randint(4, 10))
    return {"prompt": f"sort{spell(numbers)} :", "chosen": spell(sorted(numbers)), "rejected": spell(numbers)}


args = DPOConfig(
    output_dir="out",
    max_steps=steps,
    per_device_train_batch_size=4,
    learning_rate=5e-4,
    beta=0.1,
    logging_steps=50,
    save_strategy="no",
    report_to="none",
    disable_tqdm=True,
    use_cpu=True,
    bf16=False,
    seed=0,
)
trainer = DPOTrainer(
    model="base",
    args=args,
    train_dataset=Dataset.from_list([example() for _ in range(512)]),
    processing_class=tokenizer,
    callbacks=[Clock()],
)
trainer.remove_callback(PrinterCallback)
result = trainer.train()

print("loss", result.training_loss)
print("checksum", sum(p.double().abs().sum().item() for p in trainer.model.parameters()))
mean_step_ms = 1000 * (ends[-1] - ends[4]) / (len(ends) - 5)
Path("clock.json").write_text(json.dumps({"steps": len(ends), "mean_step_ms": mean_step_ms}))
