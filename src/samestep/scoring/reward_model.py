"""A sequence-classification model with one output, as a scorer."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForSequenceClassification

from samestep.console import quiet_libraries
from samestep.devices import is_gpu
from samestep.distributed import World
from samestep.errors import InputError, first_line, reraise_as, some
from samestep.models.classifier import ADAPTER_CONFIG_FILE
from samestep.models.hub import find_file, from_pretrained, refuse_run_folder
from samestep.models.quantize import SETTINGS_FILE, round_base
from samestep.models.stored_adapter import StoredAdapter
from samestep.models.tokenizer import read_tokenizer
from samestep.scoring.function import Answer

_BATCH_TOKENS = 4096
_Ids = tuple[int, ...]


class RewardModel:
    """It waits in host memory, so that it takes none of the device's memory from training."""

    def __init__(self, name: str, device: torch.device) -> None:
        self._name, self._device = name, device
        refuse_run_folder(name, "the reward model")
        self._tokenizer: Any = read_tokenizer(name)
        if self._tokenizer is None:
            raise InputError(f"the reward model {name} has no tokenizer")
        dtype = "auto" if is_gpu(device) else "float32"
        try:
            with quiet_libraries():
                self._model, missing = _load(name, dtype)
        except (OSError, ValueError, RuntimeError) as error:
            raise InputError(f"cannot load the reward model {name}: {first_line(error)}") from None
        if missing:
            raise InputError(f"{name} is no reward model: it has no weights for {some(sorted(missing))}")
        if (outputs := self._model.config.num_labels) != 1:
            raise InputError(f"{name} is no reward model: it has {outputs} outputs, and should have 1")
        self._text_config = self._model.config.get_text_config()
        self._padding = self._text_config.pad_token_id

    def encode(self, answer: Answer) -> list[int]:
        """A chat is rendered in the reward model's own template."""
        prompt = answer.prompt
        if isinstance(prompt.content, str):
            ids = self._tokenizer(prompt.content + answer.text, verbose=False)["input_ids"]
        elif not self._tokenizer.chat_template:
            raise InputError(f"{prompt.origin}: this is a chat, and the reward model {self._name} has no chat template")
        elif not all(isinstance(message["content"], str) for message in prompt.content):
            raise InputError(f"{prompt.origin}: the reward model {self._name} cannot be given images or audio")
        else:
            problem = f"{prompt.origin}: the chat template of the reward model {self._name} refuses it"
            options = getattr(self._model.config, "chat_template_kwargs", {}) | {"tokenize": False}
            with reraise_as(InputError, problem, Exception):  # A template is a program, and may fail in any way.
                text = self._tokenizer.apply_chat_template([*prompt.content, *answer.completion], **options)
            ids = self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        positions = getattr(self._text_config, "max_position_embeddings", None) or len(ids)
        if len(ids) > positions and not getattr(self._text_config, "rope_parameters", None):
            problem = f"with its answer it has {len(ids)} tokens, and the reward model {self._name} takes {positions}"
            raise InputError(f"{prompt.origin}: {problem}")
        return ids

    def __call__(self, answers: Sequence[Answer], world: World) -> list[float]:
        """Every rank passes the same answers. Each value is what the model gives for that text alone.

        The batches are the same on any number of ranks, and equal texts run once, so rounding tells neither apart.
        """
        sequences = [tuple(self.encode(answer)) for answer in answers]
        batches = list(_batches(dict.fromkeys(sequences)))
        by_rank = world.all_gather(self._score(batches[world.rank :: world.size]))
        values: dict[_Ids, float] = {}
        for number, batch in enumerate(batches):
            values.update(zip(batch, by_rank[number % world.size][number // world.size], strict=True))
        return [values[sequence] for sequence in sequences]

    @torch.no_grad()
    def _score(self, batches: Sequence[list[_Ids]]) -> list[list[float]]:
        try:
            self._model.to(self._device)
            return list(map(self._forward, batches))
        finally:
            self._model.to("cpu")

    def _forward(self, sequences: list[_Ids]) -> list[float]:
        padding = self._padding
        if padding is None:  # transformers reads the last token that is not padding, so no text may have that id
            used = {sequence[-1] for sequence in sequences if sequence}
            padding = self._text_config.pad_token_id = min(set(range(len(used) + 1)) - used)
        lengths, longest = torch.tensor(list(map(len, sequences))), max(1, *map(len, sequences))
        ids = torch.tensor([sequence + (padding,) * (longest - len(sequence)) for sequence in sequences])
        mask = (torch.arange(longest) < lengths[:, None]).long()
        output = self._model(input_ids=ids.to(self._device), attention_mask=mask.to(self._device))
        return output.logits[:, 0].float().tolist()


def _batches(sequences: Iterable[_Ids]) -> Iterator[list[_Ids]]:
    """Sequences of similar length."""
    waiting = sorted(sequences, key=len, reverse=True)
    while waiting:
        size = max(1, _BATCH_TOKENS // max(1, len(waiting[0])))
        yield waiting[:size]
        del waiting[:size]


def _load(name: str, dtype: str) -> tuple[Any, Collection[str]]:
    """The model, and the weights that its files lack. An adapter that a run exported is put on its base model."""
    if (config_file := find_file(name, ADAPTER_CONFIG_FILE)) is None:
        model, loading = from_pretrained(
            AutoModelForSequenceClassification, name, dtype=dtype, output_loading_info=True
        )
        return model, loading["missing_keys"]
    from peft import PeftModel  # a slow import

    base, config = StoredAdapter(name).base, AutoConfig.from_pretrained(config_file, trust_remote_code=False)
    # The adapter has the score head, and the embeddings if they have grown.
    options = {"dtype": dtype, "config": config, "ignore_mismatched_sizes": True}
    model = from_pretrained(AutoModelForSequenceClassification, base, **options)
    if find_file(name, SETTINGS_FILE):
        round_base(model, base)
    return PeftModel.from_pretrained(model, name).eval(), ()
