"""A Lightning module whose `training_step` calls its parts, and never its own `forward`."""

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader


class Autoencoder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 512))
        self.decoder = nn.Sequential(nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 512))
        self.criterion = nn.MSELoss()

    def training_step(self, batch):
        return self.criterion(self.decoder(self.encoder(batch)), batch)

    def validation_step(self, batch):
        return self.training_step(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


torch.set_num_threads(1)
torch.manual_seed(0)
model = Autoencoder()
batches = DataLoader(torch.randn(6, 256, 512), batch_size=None)
quiet = dict.fromkeys(
    ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
)
lightning.Trainer(max_epochs=2, accelerator="cpu", limit_val_batches=2, **quiet).fit(model, batches, batches)
print(sum(parameter.sum().item() for parameter in model.parameters()))
