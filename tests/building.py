"""The parts of a run, for tests that look inside one."""

from samestep.config import load_config
from samestep.data.microbatch import BatchingConfig, split_by_tokens
from samestep.distributed import World
from samestep.modalities.custom import UserComponents
from samestep.trainer.build import build, choose_modality
from samestep.types import Progress


def modality_of(config):
    return choose_modality(load_config(config), UserComponents())


def setup_of(config):
    """The model on the CPU with its initial weights, and the sampler of its run."""
    modality = modality_of(config)
    modality.prepare(training=True)
    sampler = modality.sampler(Progress())
    return build(modality, World.join("cpu"), None, sampler), sampler


def split(rows, ranks, max_tokens, form, count_multiple=1, **options):
    """Each rank's micro-batches."""
    batching = BatchingConfig(form, max_tokens, dp_size=ranks, count_multiple=count_multiple, **options)
    return split_by_tokens(rows, batching)
