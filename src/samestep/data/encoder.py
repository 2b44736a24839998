"""From examples to token ids and loss weights."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from samestep.data import long_text
from samestep.data.examples import BadRecord, Chat, Example, Text, Tokens
from samestep.data.template import ChatTemplate, Span

_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Rendered:
    text: str
    spans: list[Span] | None  # None: every token is trained on
    complete: bool  # the chat template has already added all special tokens
    tokens: Tokens | None = None  # a long text is tokenized while it is rendered, because that can fail


class Encoder:
    """Tokenizes examples. `missing` is the advice to give if there is text but no tokenizer."""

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
    def template(self) -> ChatTemplate:
        if not self.tokenizer.chat_template:
            raise BadRecord("this is a chat, and the tokenizer has no template; set model.chat_template=chatml")
        return ChatTemplate(self.tokenizer)

    def render(self, example: Example, train_on: str, remarks: Counter[str]) -> Rendered | Tokens:
        """Turn an example into text. All that can fail happens here, so that an error names a single record."""
        if isinstance(example, Tokens):
            return example
        if self.tokenizer is None:
            raise BadRecord(f"text needs a tokenizer; {self._missing}")
        spans: list[Span] | None = None
        if isinstance(example, Chat):
            text, spans, warnings = self.template.render(example, train_on)
            remarks.update(warnings)
        else:
            text = example.text
            if example.trained_from is not None:
                remarks.update(["an answer is empty"] * (example.trained_from == len(text)))
                spans = [(0 if train_on == "all" else example.trained_from, len(text), 1.0)]
        if spans is not None and not self.tokenizer.is_fast:
            raise BadRecord("telling prompt from answer needs a fast tokenizer (a tokenizer.json)")
        refuse_surrogates(text)
        rendered = Rendered(text, spans, complete=isinstance(example, Chat))
        is_long = self.tokenizer.is_fast and len(text) > long_text.WINDOW_CHARACTERS
        return replace(rendered, tokens=self._encode_long(rendered)) if is_long else rendered

    def render_prompt(self, example: Chat | Text) -> str:
        """The text for the model to continue."""
        text = self.template.prompt_for(example) if isinstance(example, Chat) else example.text
        refuse_surrogates(text)
        return text

    def encode_prompt(self, example: Example) -> list[int]:
        """Like a training example, but without an end."""
        if isinstance(example, Tokens):
            return example.ids.tolist()
        is_text, bos = isinstance(example, Text), self.tokenizer.bos_token_id
        ids = self.tokenizer(self.render_prompt(example), add_special_tokens=is_text, verbose=False).input_ids
        return ids[is_text and ids[:2] == [bos, bos] :] or [bos] * (bos is not None)

    def encode(self, items: Sequence[Rendered | Tokens]) -> list[Tokens]:
        tokens_by_index: dict[int, Tokens] = {}
        groups: dict[tuple[int, bool, bool], dict[int, Rendered]] = {}
        characters = 0
        for index, item in enumerate(items):
            if isinstance(item, Tokens):
                tokens_by_index[index] = item
            elif item.tokens is not None:
                tokens_by_index[index] = item.tokens
            else:
                characters += len(item.text)  # each batch has about one window of text, to bound the memory
                key = characters // long_text.WINDOW_CHARACTERS, item.complete, item.spans is not None
                groups.setdefault(key, {})[index] = item
        for (_, complete, has_spans), group in groups.items():
            encoded = self._tokenize([rendered.text for rendered in group.values()], not complete, has_spans)
            for (index, rendered), (ids, offsets) in zip(group.items(), encoded, strict=True):
                weights = None if rendered.spans is None else _weights(rendered.spans, np.reshape(offsets, (-1, 2)))
                tokens_by_index[index] = self._add_bos_and_eos(rendered, np.array(ids, np.int32), weights)
        return [tokens_by_index[index] for index in range(len(items))]

    @property
    def _backend(self) -> Any:
        self.tokenizer("")  # this call turns off any truncation and padding set in tokenizer.json
        return self.tokenizer.backend_tokenizer

    def _tokenize(self, texts: list[str], special: bool, offsets: bool) -> Iterator[tuple[list[int], Any]]:
        if not self.tokenizer.is_fast:
            return ((ids, None) for ids in self.tokenizer(texts, add_special_tokens=special, verbose=False).input_ids)
        backend = self._backend
        encodings = (backend.encode_batch if offsets else backend.encode_batch_fast)(texts, add_special_tokens=special)
        return ((encoding.ids, encoding.offsets if offsets else None) for encoding in encodings)

    def _encode_long(self, rendered: Rendered) -> Tokens:
        ids, weights = [], []
        for tokens in long_text.tokenize_in_windows(self._backend, rendered.text, not rendered.complete):
            ids.append(tokens[:, 0].astype(np.int32))
            if rendered.spans is not None:
                weights.append(_weights(rendered.spans, tokens[:, 1:]))
        return self._add_bos_and_eos(rendered, np.concatenate(ids), np.concatenate(weights) if weights else None)

    def _add_bos_and_eos(self, rendered: Rendered, ids: np.ndarray, weights: np.ndarray | None) -> Tokens:
        if not rendered.text:
            return Tokens(np.zeros(0, np.int32))
        if rendered.complete:
            return Tokens(ids, weights)
        bos, eos = self.tokenizer.bos_token_id, self.tokenizer.eos_token_id
        # The text may already contain a BOS or EOS that the tokenizer adds too. Keep one of each.
        head, tail = ids[:2].tolist(), ids[-2:].tolist()
        first, last = int(head == [bos, bos]), len(ids) - (tail == [eos, eos]) - (tail[-1:] == [eos])
        stop = np.array([] if eos is None else [eos], np.int32)
        if weights is not None:
            weights = np.concatenate([weights[first:last], np.ones(len(stop), np.float32)])
        return Tokens(np.concatenate([ids[first:last], stop]), weights)


def refuse_surrogates(text: str) -> None:
    if not text.isascii() and (surrogate := _SURROGATE.search(text)):
        raise BadRecord(f"the text has an unpaired surrogate, {surrogate[0]!r}")


def _weights(spans: list[Span], offsets: np.ndarray) -> np.ndarray:
    """A token has the weight of the last span that it overlaps."""
    starts, ends = offsets.T
    weights = np.zeros(len(starts), np.float32)
    # Special tokens have the offsets (0, 0), so the offsets need a running maximum to be sorted.
    lows = np.maximum.accumulate(ends).searchsorted([span[0] for span in spans], side="right")
    highs = np.maximum.accumulate(starts).searchsorted([span[1] for span in spans], side="left")
    for (_, _, weight), low, high in zip(spans, lows.tolist(), highs.tolist(), strict=True):
        weights[low:high] = weight
    weights[ends == 0] = 0
    return weights
