"""Trains a small convolutional network to tell horizontal stripes from vertical ones.

python examples/own_model.py [OUTPUT], or on several processes: torchrun --nproc-per-node 2 examples/own_model.py
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn

import samestep


def stripes(count, seed):
    generator = torch.Generator().manual_seed(seed)
    images = torch.randn(count, 1, 8, 1, generator=generator).repeat(1, 1, 1, 8)
    images[1::2] = images[1::2].mT.clone()
    images += 0.3 * torch.randn(images.shape, generator=generator)
    return torch.utils.data.TensorDataset(images, torch.arange(count) % 2)


def loss(model, batch):
    images, labels = batch
    return F.cross_entropy(model(images), labels, reduction="sum"), len(labels)


def metrics(model, batch):
    images, labels = batch
    return {"accuracy": ((model(images).argmax(dim=1) == labels).sum(), len(labels))}


def main(output="runs/stripes"):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(1, 8, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 2))
    config = {
        "output": output,
        "train": {"length": "6 epochs", "batch_size": 32},
        "optimizer": {"lr": 3e-2},
        "layout": {"blocks": "Conv2d"},  # optional: on several processes, FSDP shards these one at a time
        "eval": {"every": "1 epoch", "best": {"hits": {"metric": "accuracy"}}},
    }
    trainer = samestep.Trainer(
        config, model=model, train_data=stripes(512, 1), eval_data={"dev": stripes(128, 2)}, loss=loss, metrics=metrics
    )
    return trainer.fit()


if __name__ == "__main__":
    print(f"Best accuracy: {main(*sys.argv[1:]).best['hits']['value']:.2f}")
