"""Setting up a run's tools."""

from itertools import islice

from samestep.distributed import World
from samestep.modalities.base import Modality
from samestep.models.architecture import position_limit
from samestep.tools.conversations import Conversations

_CHECKED_PROMPTS = 64  # of each source


def conversations_for(modality: Modality, world: World) -> Conversations | None:
    """None if the run has no tools."""
    config, datasets = modality.config, modality.datasets
    if modality.needs.tools is None or datasets.tools is None:
        return None
    return Conversations(
        modality.needs.tools,
        datasets.tools,
        datasets.chat_template,
        config.model.chat_template or str(config.model.tokenizer or config.model.name),
        datasets.tokenizer,
        modality.continued,
        position_limit(modality.model.architecture.config),
        world,
        config.seed,
        config.timeout.tool_s,
    )


def check_tools(modality: Modality, world: World) -> None:
    """Refuse a chat template whose calls cannot be parsed. This needs no weights."""
    if conversations := conversations_for(modality, world):
        for source in modality.datasets.train.sources:
            for document in islice(source.rows.examples(), _CHECKED_PROMPTS):
                conversations.format_for(modality.prompt_of(document))
