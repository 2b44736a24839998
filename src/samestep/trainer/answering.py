"""`Trainer.generate`, `Trainer.model` and `Trainer.tokenizer`: using a run's result in the program that trained it."""

import logging
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any

from samestep.checkpoint.store import Checkpoint
from samestep.console import quiet_libraries
from samestep.data.examples import BadRecord
from samestep.data.locations import File
from samestep.data.readers.base import Reading, Record
from samestep.distributed import World
from samestep.errors import InputError, brief
from samestep.export.base_files import read_config
from samestep.export.convert import export_checkpoint
from samestep.export.plan import named_class
from samestep.modalities.base import Modality
from samestep.modalities.generation_config import with_generation_config
from samestep.modalities.media_records import with_portable_media
from samestep.modalities.model_spec import SCORE_HEAD, model_of, saved_architecture
from samestep.modalities.prompt_format import PromptFormat
from samestep.modalities.speech import export as speech
from samestep.models.hub import from_pretrained
from samestep.models.stored_adapter import StoredAdapter
from samestep.trainer.loading import Loaded, with_peft
from samestep.types import GenerationRequest

log = logging.getLogger(__name__)


def answers(
    loading: AbstractContextManager[Loaded],
    prompts: Sequence[Any],
    columns: Mapping[Any, str],
    max_new_tokens: int,
    temperature: float,
) -> list[str]:
    """A prompt is a text, a chat's messages or a record. All go to the engine together, which batches them."""
    with loading as setup:
        modality, prompt_format = setup.modality, setup.modality.prompt_format(setup.checkpoint)
        requests = modality.completed_requests(setup.engine, _requests(modality, prompt_format, prompts, columns))
        sampling = modality.sampling(prompt_format, max_new_tokens=max_new_tokens, temperature=temperature)
        sampling = with_generation_config(sampling, modality)
        results = setup.engine.generate(requests, sampling) if requests else []
    if cut_off := sum(not completion.stopped for (completion,) in results):
        log.warning(f"{cut_off:,} of {len(results):,} answers are cut off; see max_new_tokens")
    return [sampling.text(completion) for (completion,) in results]


def _requests(
    modality: Modality, prompt_format: PromptFormat, prompts: Sequence[Any], columns: Mapping[Any, str]
) -> list[GenerationRequest]:
    if (tokenizer := modality.model.tokenizer) is None:
        raise InputError("the model has no tokenizer, so it cannot be given text; give Trainer a tokenizer=")
    reading = Reading(chat_template_kwargs=prompt_format.chat_template_kwargs)
    template: Any = "always" if prompt_format.is_chat(tokenizer) else "chats"
    requests = []
    for row, prompt in enumerate(prompts):
        if not isinstance(prompt, str | list | Mapping):
            raise InputError(f"prompts[{row}] should be a text, a list of messages or a record, not {brief(prompt)}")
        record = {"prompt": prompt} if isinstance(prompt, str | list) else dict(prompt)
        mapped = columns if isinstance(prompt, Mapping) and prompt.keys() & columns.values() else {}
        try:
            entry = Record(row + 1, with_portable_media(record, mapped))
            asked = modality.prompt(
                File("prompts"), entry, replace(reading, columns=mapped), needs_answer=False, template=template
            )
        except BadRecord as error:
            if record.keys() >= {"role", "content"}:
                raise InputError(f"prompts[{row}] is one message; wrap a chat in a list, as in [messages]") from None
            raise InputError(f"prompts[{row}]: {error}") from None
        requests.append(replace(asked.request, row=row))
    return requests


def plain_model(checkpoint: Checkpoint, world: World) -> Any:
    """The checkpoint as transformers or peft loads its export, in the host's memory. A classifier is merged."""
    trusted = model_of(checkpoint).trust_remote_code
    if speech.Description.of(str(checkpoint.model_files.absolute())):
        raise InputError("transformers has no class for this speech model; use trainer.generate or trainer.export")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        folder = export_checkpoint(
            checkpoint, Path(scratch, "model"), merge=SCORE_HEAD in checkpoint.metadata, check=False
        )
        if adapter := StoredAdapter.find(str(folder)):
            return with_peft(adapter, bool(checkpoint.metadata.get("media")), trusted, world)
        kind = None if trusted else named_class(read_config(folder / "config.json"))
        with quiet_libraries():
            return from_pretrained(kind or saved_architecture(checkpoint, str(folder)).auto_class, str(folder), trusted)
