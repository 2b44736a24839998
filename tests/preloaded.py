"""Imported by the fork server, so that no rank has to do this by itself. It halves a small test's time."""

import gc

import peft  # noqa: F401
import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

import samestep.cli
import samestep.parallel.fsdp
import samestep.trainer.trainer  # noqa: F401

import families
import jobs  # noqa: F401

if torch.version.cuda is None:  # with CUDA, this import would initialize it, and then no fork could use it
    import bitsandbytes  # noqa: F401
get_checkpoint_conversion_mapping("llama")  # compiles the patterns of every model
for family in families.FAMILIES | families.VARIANTS:
    MODEL_FOR_CAUSAL_LM_MAPPING[type(families.config_of(family))]
with torch._subclasses.FakeTensorMode():  # as DTensor's first operation does
    torch.zeros(2).add(1)
gc.freeze()  # or each rank's first collection copies all the server's pages
