"""torchtitan 0.2.2 on a pretraining workload: its own trainer and Llama, with the workload's weights and rows."""

import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import torchtitan.components.quantization.float8  # noqa: F401 (registers the converter)
from safetensors.torch import load_file
from torchtitan.components.dataloader import BaseDataLoader
from torchtitan.config import JobConfig
from torchtitan.models import llama3
from torchtitan.models.llama3.model.args import RoPEScalingArgs
from torchtitan.protocols.train_spec import register_train_spec
from torchtitan.train import Trainer
from transformers import AutoConfig

from samestep import null_gpu

from workloads import BETAS, CLIP, END_OF_TEXT, EPS, LR, read_rows


def train(entry: Any, watch: Any, fp8: bool) -> None:
    def log(step: int, loss: float, largest_loss: float, grad_norm: float, **others: Any) -> None:
        watch.step_ended()  # first, since its own log resets the peak of memory
        own_log(step, loss, largest_loss, grad_norm, **others)
        watch.logged(loss, grad_norm)

    # A job of one process. Port 0 lets the system choose.
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    register_train_spec("workload", _spec(entry))
    trainer = Trainer(_job(entry, fp8))
    own_log, trainer.metrics_processor.log = trainer.metrics_processor.log, log
    trainer.train()


def _spec(entry: Any) -> Any:
    config, spec = AutoConfig.from_pretrained(entry.model), llama3.get_train_spec()
    shape = llama3.TransformerModelArgs(
        dim=config.hidden_size,
        n_layers=config.num_hidden_layers,
        n_heads=config.num_attention_heads,
        n_kv_heads=config.num_key_value_heads,
        vocab_size=config.vocab_size,
        # It rounds its MLP's width up to a multiple, so a small width and this multiple give the one we want.
        ffn_dim_multiplier=0.1,
        multiple_of=config.intermediate_size,
        norm_eps=config.rms_norm_eps,
        rope_theta=config.rope_parameters["rope_theta"],
        rope_scaling_args=RoPEScalingArgs(scaling_factor=1.0),
        attn_type="varlen",
        attn_mask_type="block_causal",
    )

    class Llama(llama3.Transformer):
        def init_weights(self, buffer_device: torch.device | None = None) -> None:
            super().init_weights(buffer_device)
            weights = {
                name: w for file in Path(entry.model).glob("*.safetensors") for name, w in load_file(file).items()
            }
            if config.tie_word_embeddings:
                self.output.weight = self.tok_embeddings.weight
                weights["lm_head.weight"] = weights["model.embed_tokens.weight"]
            weights = spec.state_dict_adapter(shape, None).from_hf(weights)
            for name, weight in self.named_parameters():
                weight.copy_(weights[name.replace("_orig_mod.", "")])  # compiled blocks have that in their names

        def get_attention_masks(self, input_batch: torch.Tensor, **others: Any) -> Any:
            if not null_gpu.ACTIVE:
                return super().get_attention_masks(input_batch, **others)
            # It looks for the documents' ends on the device, where the null GPU has no tokens.
            found = super().get_attention_masks(next(host_ids), **others)
            bounds = found.cu_seq_q.pin_memory().to(input_batch.device, non_blocking=True)
            return found._replace(cu_seq_q=bounds, cu_seq_k=bounds)

    class Rows(BaseDataLoader):
        def __iter__(self) -> Iterator[tuple[dict[str, torch.Tensor], torch.Tensor]]:
            yield from (({"input": ids}, targets) for ids, targets in batches)

        def state_dict(self) -> dict[str, Any]:
            return {}

        def load_state_dict(self, state: dict[str, Any]) -> None:
            raise NotImplementedError

    rows = read_rows(entry.workload, entry.folder)
    ids, labels = (
        torch.tensor([[n for doc in row for n in doc[key]] for row in rows]) for key in ("input_ids", "labels")
    )
    # It takes labels that are shifted already. A row's first is no target, so rolling leaves none at the end.
    batches = list(zip(ids.split(entry.rows), labels.roll(-1, dims=1).split(entry.rows), strict=True))
    host_ids = iter(ids.split(entry.rows))
    return dataclasses.replace(
        spec,
        model_cls=Llama,
        model_args={"workload": shape},
        build_dataloader_fn=lambda **_: Rows(),
        build_tokenizer_fn=lambda job: SimpleNamespace(eos_id=END_OF_TEXT),  # all that it asks, to find the documents
        state_dict_adapter=None,
    )


def _job(entry: Any, fp8: bool) -> JobConfig:
    workload, job = entry.workload, JobConfig()
    job.job.dump_folder = str(entry.output)
    job.model.name = job.model.flavor = "workload"
    job.training.local_batch_size, job.training.global_batch_size = entry.rows, workload.batch_size
    job.training.seq_len, job.training.steps, job.training.max_norm = workload.seq_len, workload.steps, CLIP
    job.optimizer.lr, job.optimizer.eps, job.optimizer.weight_decay = LR, EPS, 0.0
    job.optimizer.beta1, job.optimizer.beta2 = BETAS
    job.lr_scheduler.warmup_steps, job.lr_scheduler.min_lr_factor = 0, 1.0
    job.activation_checkpoint.mode, job.compile.enable, job.metrics.log_freq = "none", True, 1
    if fp8:
        job.model.converters, job.quantize.linear.float8.filter_fqns = ["quantize.linear.float8"], ["output"]
    return job
