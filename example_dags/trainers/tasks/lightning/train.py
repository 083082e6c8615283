"""Fit a small network with Lightning's own launcher, and resume from its last checkpoint."""

import json
import os
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

FOLDER = os.environ["KONDUKTOR_CHECKPOINT_DIR"]


class Regression(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.network = nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 1))

    def on_train_start(self) -> None:
        print(f"Starting at step {self.global_step}.")

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        loss = nn.functional.mse_loss(self.network(batch[0]), batch[1])
        self.log("loss", loss)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.02)


lightning.seed_everything(0)
inputs = torch.randn(640, 16)
data = DataLoader(TensorDataset(inputs, inputs.mean(1, keepdim=True)), batch_size=32)
trainer = lightning.Trainer(
    default_root_dir=FOLDER,
    # A fixed dirpath lets "last" find the checkpoint. By default each attempt would get a new version_N.
    callbacks=[ModelCheckpoint(FOLDER, every_n_train_steps=10, save_last=True)],
    num_nodes=int(os.environ["NUM_NODES"]),
    strategy="ddp",
    max_steps=60,
)
trainer.fit(Regression(), data, ckpt_path="last")
if trainer.is_global_zero:
    result = {"step": trainer.global_step, "loss": trainer.callback_metrics["loss"].item()}
    Path(os.environ["KONDUKTOR_OUTPUT_DIR"], "result.json").write_text(json.dumps(result))
