"""Runs real trainers on two gloo ranks: `python trainers.py lightning|accelerate FOLDER`.

Each rank writes the steps that it saw to FOLDER/<run>.<rank>.json, a list for each epoch.
"""

import json
import os
import sys
from pathlib import Path

import torch

import epistore

TRAINER, FOLDER = sys.argv[1], Path(sys.argv[2])
EPOCHS = 3


def make_loader():
    return epistore.Loader(epistore.open(FOLDER / "store").windows(1), 3, seed=1)


def with_lightning():
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.seen = torch.nn.Parameter(torch.ones(1)), {}

        def training_step(self, batch):
            self.seen.setdefault(self.current_epoch, []).append(batch["step"].tolist())
            return self.weight.square()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def fit(run, callbacks=(), **options):
        trainer = lightning.Trainer(
            accelerator="cpu",
            devices=2,
            strategy="ddp",
            max_epochs=EPOCHS,
            callbacks=list(callbacks),
            enable_checkpointing=bool(callbacks),
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        trainer.fit(model := Model(), make_loader(), **options)
        (FOLDER / f"{run}.{trainer.global_rank}.json").write_text(json.dumps(model.seen))

    every_step = ModelCheckpoint(FOLDER, "{step}", every_n_train_steps=1, save_top_k=-1)
    every_epoch = ModelCheckpoint(FOLDER, "{epoch}", every_n_epochs=1, save_top_k=-1)
    fit("whole", [every_step, every_epoch])
    for checkpoint in ("step=6", "step=8", "epoch=1"):
        fit(checkpoint, ckpt_path=FOLDER / f"{checkpoint}.ckpt")


def with_accelerate():
    from accelerate import Accelerator

    def train(run, loader, first_epoch):
        seen = {}
        for epoch in range(first_epoch, EPOCHS):
            loader.set_epoch(epoch)
            for batch in loader:
                seen.setdefault(epoch, []).append(batch["step"].tolist())
                if (run, epoch, len(seen[epoch])) == ("whole", 1, 2):
                    accelerator.save_state(FOLDER / "checkpoint")
        (FOLDER / f"{run}.{accelerator.process_index}.json").write_text(json.dumps(seen))

    loader = make_loader()
    accelerator = Accelerator(cpu=True)
    loader = accelerator.prepare(loader)
    accelerator.register_for_checkpointing(loader)
    train("whole", loader, 0)
    accelerator.wait_for_everyone()
    accelerator.load_state(FOLDER / "checkpoint")
    train("step=6", loader, 1)


if __name__ == "__main__":
    {"lightning": with_lightning, "accelerate": with_accelerate}[TRAINER]()
    torch.distributed.barrier()
    os._exit(0)  # gloo's threads sometimes abort while Python shuts down
