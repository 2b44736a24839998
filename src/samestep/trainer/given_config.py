"""Turns the `TrainingArguments` of transformers or TRL, which a Trainer may be given as its config, into samestep's."""

import copy
import json
import logging
import os
from collections.abc import Mapping
from typing import Any

from samestep.config import Config, translate
from samestep.config.translate.document import by_reason
from samestep.distributed import rank_and_world_size
from samestep.errors import InputError
from samestep.modalities.custom import UserComponents
from samestep.trainer.given_data import first_item

log = logging.getLogger(__name__)


def as_config(config: Any, given: UserComponents) -> Any:
    """What `load_config` takes."""
    if isinstance(config, Config | Mapping | str | os.PathLike | None):
        return config
    if "TrainingArguments" not in (kind.__name__ for kind in type(config).__mro__):
        raise InputError(
            f"config should be a path, a dict, a samestep.Config or TrainingArguments, and is a {type(config).__name__}"
        )
    first: Any = first_item(given.train, config.seed) if given.train else None
    has_completions = isinstance(first, Mapping) and {"prompt", "completion"} <= first.keys()
    # In one process with several GPUs, transformers gives each of them a batch.
    devices = max(rank_and_world_size()[1], config.n_gpu)
    arguments = copy.copy(config)
    if hasattr(arguments, "reward_weights"):  # They go with the argument `rewards`.
        arguments.reward_weights = None
    translation = translate.from_arguments(arguments, devices, has_completions, has_eval=bool(given.sets))
    name = type(config).__name__
    if has_completions and isinstance(first["completion"], list) and name == "SFTConfig":
        log.info("TRL also trains on what a template writes after an answer's stop token, so the losses may differ")
    if translation.unsupported:
        log.warning(f"These settings of {name} are not carried over:" + _listed(translation.unsupported))
    if translation.needless:
        log.info(f"These settings of {name} are not needed here:" + _listed(translation.needless))
    for note in translation.notes:
        log.info(note)
    return translation.config


def overrides(name: Any) -> list[str]:
    """The arguments that replace keys of the config, as a command line would give them."""
    return [] if name is None else [f"model.name={json.dumps(str(name), ensure_ascii=False)}"]


def _listed(reasons: dict[str, str]) -> str:
    return "".join(f"\n  {line}" for line in by_reason(reasons))
