"""Train a tiny BERT on pairs of sentences with SentenceTransformerTrainer."""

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
from sentence_transformers import (
    SentenceTransformer,
    SentenceTransformerTrainer,
    SentenceTransformerTrainingArguments,
)
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
from transformers import BertConfig, BertModel, BertTokenizer, PrinterCallback, TrainerCallback, set_seed

steps = int(sys.argv[1]) if len(sys.argv) > 1 else 950
torch.set_num_threads(1)
set_seed(0)
ends = []


class Clock(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        ends.append(time.perf_counter())


words = [f"word{i}" for i in range(200)]
vocab = {word: i for i, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words])}
BertTokenizer(vocab=vocab).save_pretrained("base")
config = BertConfig(
    vocab_size=len(vocab),
    hidden_size=32,
    intermediate_size=64,
    num_hidden_layers=2,
    num_attention_heads=4,
    max_position_embeddings=32,
)
BertModel(config).save_pretrained("base")
model = SentenceTransformer("base", device="cpu")


def pair():
    sentence = random.sample(words, random.randint(6, 14))
    return {"anchor": " ".join(sentence), "positive": " ".join(random.sample(sentence, 5))}


args = SentenceTransformerTrainingArguments(
    output_dir="out",
    max_steps=steps,
    per_device_train_batch_size=16,
    learning_rate=1e-3,
    logging_steps=50,
    save_strategy="no",
    report_to="none",
    disable_tqdm=True,
    use_cpu=True,
    seed=0,
)
trainer = SentenceTransformerTrainer(
    model=model,
    args=args,
    train_dataset=Dataset.from_list([pair() for _ in range(1024)]),
    loss=MultipleNegativesRankingLoss(model),
    callbacks=[Clock()],
)
trainer.remove_callback(PrinterCallback)
result = trainer.train()

print("loss", result.training_loss)
print("checksum", sum(p.double().abs().sum().item() for p in model.parameters()))
mean_step_ms = 1000 * (ends[-1] - ends[4]) / (len(ends) - 5)
Path("clock.json").write_text(json.dumps({"steps": len(ends), "mean_step_ms": mean_step_ms}))
