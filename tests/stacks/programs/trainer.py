"""A Hugging Face Trainer fine-tune with gradient accumulation. An argument names a pretrained model."""

import sys
import tempfile

import torch
import transformers

torch.set_num_threads(1)
transformers.set_seed(0)
if sys.argv[1:]:
    model = transformers.AutoModelForSequenceClassification.from_pretrained(sys.argv[1])
else:
    config = transformers.DistilBertConfig(vocab_size=500, dim=128, n_layers=2, n_heads=2, hidden_dim=512)
    model = transformers.DistilBertForSequenceClassification(config)
data = [{"input_ids": torch.randint(500, (64,)), "labels": index % 2} for index in range(128)]

with tempfile.TemporaryDirectory() as folder:
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=8,
        gradient_accumulation_steps=2,
        num_train_epochs=1,
        save_strategy="no",
        report_to=[],
        use_cpu=True,
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=data)
    for printer in (transformers.PrinterCallback, transformers.ProgressCallback):
        trainer.remove_callback(printer)
    print(trainer.train().training_loss)
