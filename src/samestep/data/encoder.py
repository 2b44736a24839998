"""From examples to token ids and loss weights."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from samestep.data.examples import BadRecord, Chat, Example, Tokens
from samestep.data.template import ChatTemplate, Span


@dataclass(frozen=True)
class Rendered:
    text: str
    spans: list[Span] | None  # None: every token is trained on
    complete: bool  # the template has put in every special token that belongs there


class Encoder:
    """`missing` says what to do if there is no tokenizer, which matters only once there is text."""

    def __init__(self, tokenizer: Any | None, missing: str = "set model.tokenizer") -> None:
        self.tokenizer: Any = tokenizer
        self._missing = missing

    @cached_property
    def fingerprint(self) -> str:
        tokenizer = self.tokenizer
        if tokenizer is None:
            return ""
        rules = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else sorted(tokenizer.get_vocab().items())
        parts = (rules, sorted(tokenizer.special_tokens_map.items()), tokenizer.chat_template)
        return hashlib.sha256(repr((*parts, tokenizer.split_special_tokens)).encode()).hexdigest()

    @cached_property
    def _template(self) -> Callable[[Chat], tuple[str, list[Span]]]:
        if not self.tokenizer.chat_template:
            raise BadRecord(
                "this is a chat, and the tokenizer has no chat template; "
                "set model.chat_template to a Jinja file, or use an instruction-tuned model"
            )
        return ChatTemplate(self.tokenizer).render

    def render(self, example: Example) -> Rendered | Tokens:
        """The part of encoding that can fail, apart from `encode` so that a failure has one line."""
        if isinstance(example, Tokens):
            return example
        if self.tokenizer is None:
            raise BadRecord(f"text needs a tokenizer; {self._missing}")
        if isinstance(example, Chat):
            rendered = Rendered(*self._template(example), complete=True)
        elif example.trained_from is None:
            rendered = Rendered(example.text, None, complete=False)
        else:
            rendered = Rendered(example.text, [(example.trained_from, len(example.text), 1.0)], complete=False)
        if rendered.spans is not None and not self.tokenizer.is_fast:
            raise BadRecord("telling prompt from answer needs a fast tokenizer (a tokenizer.json)")
        try:
            rendered.text.encode()
        except UnicodeEncodeError as error:
            raise BadRecord(f"the text holds half a character, {rendered.text[error.start]!r}") from None
        return rendered

    def encode(self, items: Sequence[Rendered | Tokens]) -> list[Tokens]:
        """Many at a time, so that the tokenizer can use every core."""
        done = {i: item for i, item in enumerate(items) if isinstance(item, Tokens)}
        for complete in (False, True):
            group = {i: r for i, r in enumerate(items) if isinstance(r, Rendered) and r.complete == complete}
            if group:
                texts = [rendered.text for rendered in group.values()]
                encoded = self.tokenizer(
                    texts, add_special_tokens=not complete, return_attention_mask=False, verbose=False
                )
                for row, (index, rendered) in enumerate(group.items()):
                    offsets = None if rendered.spans is None else encoded.encodings[row].offsets
                    done[index] = self._finish(rendered, encoded["input_ids"][row], offsets)
        return [done[index] for index in range(len(items))]

    def _finish(self, rendered: Rendered, ids: list[int], offsets: list[tuple[int, int]] | None) -> Tokens:
        if not rendered.text:
            return Tokens(np.zeros(0, np.int32))
        weights = None
        if rendered.spans is not None:
            starts, ends = np.array(offsets).reshape(-1, 2).T
            weights = np.zeros(len(ids))
            for start, end, weight in rendered.spans:
                weights[(ends > start) & (starts < end)] = weight
        if not rendered.complete:
            bos, eos = self.tokenizer.bos_token_id, self.tokenizer.eos_token_id
            # The text may spell out a token that the tokenizer adds as well.
            first, last = int(ids[:2] == [bos, bos]), len(ids) - int(ids[-2:] == [eos, eos])
            if eos is not None and ids[-1:] == [eos]:
                last -= 1
            stop = [] if eos is None else [eos]
            ids = ids[first:last] + stop
            if weights is not None:
                weights = np.append(weights[first:last], [1.0] * len(stop))
        return Tokens(np.array(ids, np.int32), weights)
