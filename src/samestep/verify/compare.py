"""A few steps on the asked layout, held against plain PyTorch. Nothing is written to the run folder."""

import json
import logging
import math
import tempfile
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from samestep.config import Config
from samestep.distributed import World
from samestep.engine import divisibility, hardware
from samestep.errors import InputError
from samestep.metrics import read
from samestep.modalities.datasets import Datasets
from samestep.modalities.detect import subject_for
from samestep.modalities.processor.modality import Media
from samestep.modalities.speech.datasets import SpeechDatasets
from samestep.modalities.speech.modality import Speech
from samestep.modalities.speech.reference import SpeechReference
from samestep.models.structure import random_settings
from samestep.objectives.registry import for_training
from samestep.trainer import optimization
from samestep.trainer.build import assemble
from samestep.trainer.preferences import assemble_for_pairs
from samestep.types import Progress
from samestep.verify.reference import PairReference, Reference

log = logging.getLogger(__name__)

WITHIN, _FLOOR = 2e-5, 1e-7  # see docs/guarantees.md
_LARGEST_PARAMETERS = 400_000_000
_ROWS_PER_HAND = 3
_LR = 1e-3


@dataclass
class Verdict:
    losses: list[tuple[float, float]] = field(default_factory=list)  # per step: the layout's, and plain PyTorch's
    #: Per parameter, its worst step's max|g - r| / (max|r| + R / 200), which the promise holds to 2e-5.
    differences: dict[str, float] = field(default_factory=dict)

    @property
    def agrees(self) -> bool:
        same_losses = all(abs(ours - plain) <= WITHIN * abs(plain) for ours, plain in self.losses)
        return same_losses and all(difference <= WITHIN for difference in self.differences.values())

    def add(self, found: Mapping[str, Tensor], reference: Mapping[str, Tensor]) -> None:
        largest, nothing = max(float(tensor.abs().max()) for tensor in reference.values()), torch.zeros(())
        for name in [*reference, *(found.keys() - reference.keys())]:
            wanted = reference.get(name, nothing)
            error = float((found.get(name, nothing) - wanted).abs().max())
            difference = error / ((float(wanted.abs().max()) + largest * _FLOOR / WITHIN) or 1.0)
            self.differences[name] = max(self.differences.get(name, 0.0), math.inf if math.isnan(error) else difference)


def verify(config: Config, steps: int) -> Verdict:
    """Every rank calls this, and gets the same verdict."""
    with tempfile.TemporaryDirectory() as folder:
        if isinstance(subject := subject_for(config), Media):
            raise InputError("verify does not cover a model that takes images or audio through its processor")
        has_audio = isinstance(subject, Speech)
        inputs = (SpeechDatasets if has_audio else Datasets)(_trial_config(config, steps, Path(folder)))
        config, plan, world = inputs.config, inputs.train, World.join(config.layout.device)
        with hardware.numerics(world.device, config.layout, config.train.precision):
            kind = SpeechReference if has_audio else Reference
            if config.objective.kind == "dpo":
                (machine, scores), kind = assemble_for_pairs(inputs, world, None, training=True), PairReference
                scores.require(plan.rows_used())
            else:
                machine = assemble(inputs, world, None, training=True)
            routing, verdict = machine.network.routing, Verdict()
            reference = kind(inputs, routing.coefficient if routing else 0.0) if world.rank == 0 else None
            found: dict[str, Tensor] = {}

            def norm(gradients: Mapping[str, Tensor]) -> Tensor:
                found.update(_on_first_rank(gradients, world, machine.layout.pipeline))
                return machine.norm(gradients)

            optimizer = optimization.optimizer_for(config, replace(machine, norm=norm))
            objective = for_training(config.objective)
            with closing(machine.loader.training(plan, Progress())) as loaded:
                taken = list(islice(loaded, steps))
            progress = Progress()
            plan.seek(progress)
            for step, data in enumerate(taken, start=1):
                (values,) = read([machine.engine.train(data, objective, optimizer, step, _LR)], world.all_reduce_sum)
                rows, progress = plan.step(progress, plan.timeline.next_rows(progress))
                if reference:
                    loss, gradients = reference.step([document for row in rows for document in row], _LR)
                    verdict.losses.append((values["loss"], loss))
                    verdict.add(found, gradients)
                found.clear()
    return world.on_rank0(lambda: verdict)


def _on_first_rank(gradients: Mapping[str, Tensor], world: World, stages: int) -> dict[str, Tensor]:
    per_stage, whole = world.size // stages, {}
    for name, gradient in gradients.items():
        gradient = gradient.full_tensor() if isinstance(gradient, DTensor) else gradient
        if world.rank % per_stage == 0:
            whole[name] = gradient.to("cpu", copy=True)
    for sender in range(per_stage, world.size, per_stage):
        parcel: list[Any] = [whole]
        if world.rank == sender:
            dist.send_object_list(parcel, 0, world.group, device=torch.device("cpu"))
        elif world.rank == 0:
            dist.recv_object_list(parcel, sender, world.group, device=torch.device("cpu"))
            whole |= parcel[0]
    return whole


def _trial_config(config: Config, steps: int, folder: Path) -> Config:
    """The layout, the model's code and the data stay the user's. Each change to the rest is announced."""
    settings, inputs = config.model_dump(mode="json"), Datasets(config)
    model, overrides = inputs.architecture.meta_model(), dict[str, Any]()
    text = model.config.get_text_config()
    asked = divisibility.axes(config.layout, World.join(config.layout.device).size)
    if random := [key for key in random_settings(model) if hasattr(text, key)]:
        log.info(f"Setting {', '.join(random)} to 0, as random masks differ between layouts")
        overrides |= dict.fromkeys(random, 0.0)
    if config.model.lora:
        settings["model"]["lora"]["dropout"] = 0.0
    if (parameters := sum(weight.numel() for weight in model.parameters())) > _LARGEST_PARAMETERS:
        smaller = _shrunken(text, asked.tensor, asked.pipeline * divisibility.chunks(config.layout, asked.pipeline))
        listed = ", ".join(f"{key} {value}" for key, value in smaller.items())
        log.info(f"This model has {parameters:,} parameters, so a copy with random weights stands in: {listed}")
        settings["model"]["init"], overrides = "random", overrides | smaller
        if config.model.freeze or config.model.keep_trainable:
            log.info("Leaving out model.freeze and model.keep_trainable, which may name blocks that the copy lacks")
            settings["model"] |= {"freeze": [], "keep_trainable": []}
    if inner := next((key for key in model.config.sub_configs if getattr(model.config, key) is text), None):
        overrides = {inner: config.model.overrides.get(inner, {}) | overrides}
    settings["model"]["overrides"] |= overrides

    rows = min(config.train.batch_size, _ROWS_PER_HAND * asked.replicate * asked.shard * asked.pipeline)
    settings["data"] |= {"eval": None, "test": None}
    if config.data.stages:
        settings["data"] |= {"train": settings["data"]["stages"][0]["train"], "stages": None}
    elif not config.data.train:
        log.info("There is no data.train, so this uses random tokens")
        pairs = config.objective.kind == "dpo"
        _write_tokens(folder / "tokens.jsonl", rows * steps, min(inputs.seq_len, 256), text.vocab_size, pairs)
        settings["data"] = {"train": str(folder / "tokens.jsonl"), "seq_len": inputs.seq_len}
    log.info(f"Comparing {steps} steps of {rows} rows in fp32, with plain gradient descent")
    settings["train"] = {"length": steps, "batch_size": rows, "precision": "fp32"}
    settings["optimizer"] = {"kind": "sgd", "weight_decay": 0, "clip": None}
    settings["layout"]["reduce_dtype"] = "fp32"
    return Config.model_validate(
        {key: settings[key] for key in ("seed", "model", "data", "objective", "train", "optimizer", "layout")}
    )


def _shrunken(text: Any, tensor: int, stages: int) -> dict[str, int]:
    """Heads, experts and the vocabulary stay, since those are what the axes have to divide."""
    fields = text.to_dict()
    dense_first = fields.get("first_k_dense_replace") or 0
    smaller = {"num_hidden_layers": min(text.num_hidden_layers, max(2, stages, dense_first + 1))}
    for key, size in fields.items():
        if key.endswith(("intermediate_size", "intermediate_size_mlp", "ffn_dim")) and isinstance(size, int):
            smaller[key] = min(size, 32 * tensor) if size % tensor == 0 else size
    heads = fields.get("num_attention_heads")
    fixed_width = "qk_rope_head_dim" in fields or "[" in str(fields.get("rope_parameters"))  # a factor per frequency
    if heads and "hidden_size" in fields and not fixed_width:
        width = min(16, text.hidden_size // heads)
        smaller |= {"hidden_size": width * heads} | ({"head_dim": width} if fields.get("head_dim") else {})
    return smaller


def _write_tokens(file: Path, count: int, longest: int, vocabulary: int, pairs: bool) -> None:
    draw = np.random.default_rng(0)

    def document(length: int) -> dict[str, Any]:
        ids = draw.integers(vocabulary // 4, max(1, vocabulary // 2), length).tolist()
        return {"input_ids": ids, "weights": [0, *draw.integers(0, 2, length - 2).tolist(), 1]}

    with file.open("w") as stream:
        for length in draw.integers(2, longest + 1, count):
            record = {"chosen": document(length), "rejected": document(length)} if pairs else document(length)
            stream.write(json.dumps(record) + "\n")
