"""How prompts were formatted in training, so that generation can format them in the same way."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from samestep.data.examples import BadRecord
from samestep.data.template import ChatTemplate
from samestep.errors import InputError, reraise_as
from samestep.models.hub import find_file

#: An export has this file only if its prompts differ from the default use of its chat template.
FILE = "samestep_prompt.json"
_FORMAT = 1


@dataclass(frozen=True)
class PromptFormat:
    plain_text: bool = False  # even if the tokenizer has a chat template
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def load(cls, model: str) -> "PromptFormat":
        if (file := find_file(model, FILE)) is None:
            return cls()
        with reraise_as(InputError, f"cannot read {file}", ValueError, KeyError, TypeError):
            stored = json.loads(file.read_text(encoding="utf-8"))
            if stored["format"] > _FORMAT:
                raise InputError(f"{file} needs a newer samestep")
            return cls(bool(stored["plain_text"]), dict(stored["chat_template_kwargs"]))

    def save(self, folder: Path) -> None:
        if self != PromptFormat():
            (folder / FILE).write_text(json.dumps({"format": _FORMAT} | asdict(self), indent=2) + "\n")

    def is_chat(self, tokenizer: Any | None) -> bool:
        return bool(getattr(tokenizer, "chat_template", None)) and not self.plain_text

    def prompt_ids(self, tokenizer: Any, prompt: str) -> list[int]:
        if self.is_chat(tokenizer):
            try:
                text = ChatTemplate(tokenizer).prompt(prompt, self.chat_template_kwargs)
            except BadRecord as error:
                raise InputError(f"for a single question, {error}") from None
            ids = tokenizer(text, add_special_tokens=False)["input_ids"]
        else:
            ids = tokenizer(prompt)["input_ids"] or [token for token in [tokenizer.bos_token_id] if token is not None]
        if not ids:
            raise InputError("the prompt is empty")
        return ids

    def stops(self, tokenizer: Any | None) -> list[str]:
        """Returns the strings that end an answer, besides the model's EOS tokens."""
        try:
            return ChatTemplate(tokenizer).stops(self.chat_template_kwargs) if self.is_chat(tokenizer) else []
        except BadRecord as error:
            raise InputError(f"for a question and its answer, {error}") from None
