"""Running a few steps on the configured layout and in plain PyTorch. Nothing is written to the run folder."""

import copy
import json
import logging
import math
import tempfile
from collections.abc import Iterator, Mapping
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
from samestep.config.schema.model import ModelSource
from samestep.data.randomness import preserved_rng
from samestep.distributed import World
from samestep.engine import divisibility, hardware
from samestep.errors import InputError, counted
from samestep.metrics import read
from samestep.modalities.base import Modality
from samestep.modalities.custom import UserComponents
from samestep.modalities.teacher_spec import TeacherSpec
from samestep.models.structure import random_settings
from samestep.models.tokenizer import tokenizer_source
from samestep.parallel.mesh import ParallelDims
from samestep.schedule import derive_seed
from samestep.trainer import optimization
from samestep.trainer.build import Setup, build, choose_modality, objectives_for
from samestep.trainer.plain_trainer import PlainTrainer
from samestep.trainer.rollout_batches import Bundle
from samestep.types import Needs, Progress, StepData

log = logging.getLogger(__name__)

WITHIN, _FLOOR = 2e-5, 1e-7  # see docs/guarantees.md
_ROUNDING_OF_DEEP_MODELS = 1e-4  # it only chooses the explanation of a failure
_LARGEST_PARAMETERS = 400_000_000
_ROWS_PER_RANK = 3
_LR = 1e-3
_ANSWER_TOKENS = 16


@dataclass
class Verdict:
    losses: list[tuple[float, float]] = field(default_factory=list)  # each step's: the layout's, and plain PyTorch's
    #: For each parameter, the largest over the steps of max|g - r| / (max|r| + R / 200). Here g is its gradient, r is
    #: plain PyTorch's, and R is the largest element of any r.
    differences: dict[str, float] = field(default_factory=dict)
    #: A loss is compared as if it were at least this large, where it is a sum of terms that cancel.
    least_loss: float = 0.0

    @property
    def agrees(self) -> bool:
        same_losses = all(abs(ours - plain) <= WITHIN * max(abs(plain), self.least_loss) for ours, plain in self.losses)
        return same_losses and all(difference <= WITHIN for difference in self.differences.values())

    def __bool__(self) -> bool:
        return self.agrees

    @property
    def summary(self) -> str:
        worst = max(self.differences, key=self.differences.__getitem__)
        sizes = f"the worst gradient is off by {self.differences[worst]:.1e} ({worst}), and {WITHIN:.0e} is allowed"
        if self.agrees:
            return f"This layout takes the same step as plain PyTorch: {sizes}."
        cause = "A loss that returns a mean for a sum is one cause"
        if self.differences[worst] < _ROUNDING_OF_DEEP_MODELS:
            cause = "In a deep pretrained model, fp32's rounding alone can be this large, in plain PyTorch too"
        return f"this layout and plain PyTorch disagree: {sizes}. {cause}"

    def add(self, gradients: Mapping[str, Tensor], reference: Mapping[str, Tensor]) -> None:
        largest, zero = max(float(tensor.abs().max()) for tensor in reference.values()), torch.zeros(())
        for name in [*reference, *(gradients.keys() - reference.keys())]:
            expected = reference.get(name, zero)
            error = float((gradients.get(name, zero) - expected).abs().max())
            difference = error / ((float(expected.abs().max()) + largest * _FLOOR / WITHIN) or 1.0)
            self.differences[name] = max(self.differences.get(name, 0.0), math.inf if math.isnan(error) else difference)


def verify(config: Config, steps: int, components: UserComponents | None = None) -> Verdict:
    """Every rank calls this, and gets the same verdict. A user's module is copied, and stays as it is."""
    components = components or UserComponents()
    components = replace(components, model=copy.deepcopy(components.model), sets={}, metrics=None)
    with tempfile.TemporaryDirectory() as folder, preserved_rng():
        trial = _trial_config(choose_modality(config, components), steps, Path(folder), components.train is not None)
        modality, world, verdict = choose_modality(trial, components), World.join(config.layout.device), Verdict()
        verdict.least_loss = float(modality.needs.rewards or bool(modality.needs.divergence))
        if teacher := modality.datasets.teacher:
            modality.datasets.teacher = _simplified_teacher(teacher, modality.config)
        modality.prepare(training=True)
        sampler = modality.sampler(Progress())
        with hardware.process_settings(world.device, trial.layout, trial.train):
            setup = build(modality, world, None, sampler)
            engine, layout, plain = setup.engine, setup.autotuner.layout, None
            # Eval mode turns off a tower's or a user's dropout, and BatchNorm's batch statistics.
            if "model_parallel" not in modality.model.supports:
                engine.dropout = False
            if world.rank == 0:
                routing = getattr(engine.model.network, "routing", None)
                objective = objectives_for(modality, World(world.device), training=False)[0]
                objective = objective.with_sampling(setup.rollouts.sampling, "fp32") if setup.rollouts else objective
                plain = PlainTrainer(modality, objective, world.device, routing.coefficient if routing else 0.0)
            gradients: dict[str, Tensor] = {}
            optimizer = optimization.optimizer_for(setup)
            optimizer.before_update = lambda local: gradients.update(_gather_on_rank0(local, world, layout.pipeline))

            for step, (data, rows, collate) in enumerate(_steps(setup, sampler, steps), start=1):
                (values,), _ = read([engine.train_step(data, setup.objective, optimizer, step, _LR)], world)
                if plain:
                    loss, expected = plain.step(rows, collate, _LR)
                    verdict.losses.append((values["loss"], loss))
                    verdict.add(gradients, expected)
                gradients.clear()
    return world.on_rank0(lambda: verdict)


def arbitrary_reward(completion_ids: list[list[int]]) -> list[float]:
    """It replaces the run's rewards, which may be equal within every group and so give no gradient to compare."""
    return [derive_seed(index, *ids) % 100 / 100 for index, ids in enumerate(completion_ids)]


def _steps(setup: Setup, sampler: Any, count: int) -> Iterator[tuple[StepData, Any, Any]]:
    """Each step for the layout, and its rows and their collate function for plain PyTorch."""
    feed = setup.modality.training_feed(sampler, Progress())
    step_rows = list(islice(feed.steps(), count))
    feed = replace(feed, steps=step_rows.__iter__)
    if not (rollouts := setup.rollouts):
        for data, rows in zip(list(setup.engine.loader.steps(feed)), step_rows, strict=True):
            yield data, rows.rows, feed.collate
        return
    for data in rollouts.steps(feed):
        rollouts.sample_round()
        data, _ = rollouts.sampled(data, Progress(), setup.objective)
        groups, _ = rollouts.update_at(data.progress.step)
        yield (
            data,
            [[Bundle([d]) for d in group if d.rollout.use != "none"] for group in groups],
            rollouts.batches.collate,
        )


def _gather_on_rank0(gradients: Mapping[str, Tensor], world: World, stages: int) -> dict[str, Tensor]:
    per_stage, full = world.size // stages, {}
    for name, gradient in gradients.items():
        gradient = gradient.full_tensor() if isinstance(gradient, DTensor) else gradient
        if world.rank % per_stage == 0:
            full[name] = gradient.to("cpu", copy=True)
    for sender in range(per_stage, world.size, per_stage):
        message: list[Any] = [full]
        if world.rank == sender:
            dist.send_object_list(message, 0, world.group, device=torch.device("cpu"))
        elif world.rank == 0:
            dist.recv_object_list(message, sender, world.group, device=torch.device("cpu"))
            full |= message[0]
    return full


def _trial_config(modality: Modality, steps: int, folder: Path, has_train_data: bool) -> Config:
    """The layout, the model's code and the data stay the user's. Each change to the rest is announced."""
    config, settings = modality.config, modality.config.model_dump(mode="json")
    dims = divisibility.resolve_degrees(config.layout, World.join(config.layout.device).size)
    if modality.model.module is None:
        _simplify_model(modality, settings["model"], dims)
    rows = min(config.train.batch_size, _ROWS_PER_RANK * dims.replicate * dims.shard * dims.pipeline)
    if modality.needs.samples:
        rows = -(-rows // modality.needs.iterations) * modality.needs.iterations
        _simplify_sampling(modality, settings)
    settings["data"] |= {"eval": None, "test": None}
    if config.data.stages:
        settings["data"] |= {"train": settings["data"]["stages"][0]["train"], "stages": None}
    elif not config.data.train and not has_train_data:
        if "model_parallel" not in modality.model.supports:
            raise InputError(f"verify needs training data {modality.when}; set data.train")
        log.info("There is no data.train, so this uses random tokens")
        seq_len, vocabulary = modality.datasets.seq_len, modality.model.architecture.text.vocab_size
        _write_tokens(folder / "tokens.jsonl", rows * steps, min(seq_len, 256), vocabulary, modality.needs)
        settings["data"] = {"train": str(folder / "tokens.jsonl"), "seq_len": seq_len}
    log.info(f"Comparing {counted(steps, 'step')} of {counted(rows, 'row')} in fp32, with plain gradient descent")
    splitting = {key: settings["train"][key] for key in ("bitwise", "micro_batch_tokens", "micro_batch_rows")}
    settings["train"] = {"length": steps, "batch_size": rows, "precision": "fp32", **splitting}
    settings["optimizer"] = {"kind": "sgd", "weight_decay": 0, "clip": None}
    settings["layout"]["reduce_dtype"] = "fp32"
    sections = ("seed", "model", "data", "objective", "sampling", "train", "optimizer", "layout")
    return Config.model_validate({key: settings[key] for key in sections})


def _simplify_sampling(modality: Modality, settings: dict[str, Any]) -> None:
    if not modality.config.data.training_stages:
        raise InputError("verify needs prompts for an objective that trains on samples; set data.train")
    tokens = settings["sampling"]["max_new_tokens"] = min(modality.config.sampling.max_new_tokens, _ANSWER_TOKENS)
    log.info(f"Both sides train on the layout's samples, of up to {tokens} tokens")
    if modality.needs.rewards:
        log.info("Their rewards are arbitrary, so that every group has a gradient, and cut-off answers are kept")
        settings["objective"]["rewards"] = [f"{__name__}:{arbitrary_reward.__name__}"]
        settings["objective"].pop("drop_cut_off", None)


def _simplify_model(modality: Modality, settings: dict[str, Any], dims: ParallelDims) -> None:
    """Change the `model` section so that it has no dropout, and so that plain PyTorch can run it on one CPU."""
    config, model, overrides = modality.config, modality.model.architecture.meta_model(), dict[str, Any]()
    text = model.config.get_text_config()
    random = [key for key in random_settings(model) if hasattr(text, key)]
    if random and "model_parallel" in modality.model.supports:
        log.info(f"Setting {', '.join(random)} to 0, as random masks differ between layouts")
        overrides |= dict.fromkeys(random, 0.0)
    if config.model.lora:
        settings["lora"]["dropout"] = 0.0
    if (parameters := sum(weight.numel() for weight in model.parameters())) > _LARGEST_PARAMETERS:
        stages = dims.pipeline * divisibility.pipeline_chunks(config.layout, dims.pipeline)
        smaller = _smaller_config(text, dims.tensor, stages)
        listed = ", ".join(f"{key} {value}" for key, value in smaller.items())
        log.info(f"This model has {parameters:,} parameters, so a smaller one with random weights is used: {listed}")
        settings["init"], overrides = "random", overrides | smaller
        if config.model.source.adapter:  # its tensors do not fit the smaller model
            settings |= {
                "name": config.model.source.base,
                "revision": None,
                "tokenizer": tokenizer_source(config.model),
            }
        if config.model.freeze or config.model.keep_trainable:
            log.info("Leaving out model.freeze and model.keep_trainable, which may name blocks that it lacks")
            settings |= {"freeze": [], "keep_trainable": []}
    settings["overrides"] |= _for_text_config(model.config, overrides, config.model.overrides)


def _simplified_teacher(teacher: TeacherSpec, config: Config) -> TeacherSpec:
    """One that plain PyTorch can run on one CPU, and that gives the student a gradient other than rounding."""
    spec, model, overrides = teacher.config.model, teacher.architecture.meta_model(), dict[str, Any]()
    if (parameters := sum(weight.numel() for weight in model.parameters())) > _LARGEST_PARAMETERS:
        log.info(f"The teacher has {parameters:,} parameters, so a smaller one with random weights is used")
        overrides = _for_text_config(model.config, _smaller_config(model.config.get_text_config(), 1, 1), {})
    elif all(getattr(spec, key) == getattr(config.model, key) for key in ("source", "init", "quantize")):
        log.info("The student starts as the teacher, so a teacher with random weights is used")
    else:
        return teacher
    random = spec.model_copy(update={"init": "random", "overrides": overrides, "lora": None})
    return TeacherSpec(random.with_source(ModelSource(spec.source.base)), config.seed + 1)


def _for_text_config(config: Any, overrides: dict[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """A multimodal config has the language model's fields in a section, of which the user may have `given` some."""
    inner = next((key for key in config.sub_configs if getattr(config, key) is config.get_text_config()), None)
    return {inner: given.get(inner, {}) | overrides} if inner else overrides


def _smaller_config(text: Any, tensor: int, stages: int) -> dict[str, int]:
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


def _write_tokens(file: Path, count: int, longest: int, vocabulary: int, needs: Needs) -> None:
    draw = np.random.default_rng(0)

    def document(length: int) -> dict[str, Any]:
        ids = draw.integers(vocabulary // 4, max(1, vocabulary // 2), length).tolist()
        return {"input_ids": ids, "weights": [0, *draw.integers(0, 2, length - 2).tolist(), 1]}

    with file.open("w") as stream:
        for number, length in enumerate(draw.integers(2, longest + 1, count)):
            record: dict[str, Any]
            record = {"chosen": document(length), "rejected": document(length)} if needs.pairs else document(length)
            if needs.head == "score" and not needs.pairs:
                record = {"input_ids": record["input_ids"], "label": number % 2}
            elif needs.feedback:
                record = record | {"label": number % 2}
            stream.write(json.dumps(record) + "\n")
