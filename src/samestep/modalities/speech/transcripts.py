"""A set's word and character error rates, from the greedy transcripts of the model where it lies."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np

from samestep.data.loader import evaluation_rows
from samestep.data.rows import Rows
from samestep.engine.greedy import Request, greedy
from samestep.modalities.audio.scoring import Errors, count_errors
from samestep.modalities.speech.dataset import SpecialTokens
from samestep.modalities.speech.datasets import SpeechDatasets
from samestep.modalities.speech.rows import Utterance
from samestep.trainer.build import Machine

_CLIPS_PER_HAND = 128
_SPARE_TOKENS = 8


def error_rates(
    machine: Machine,
    inputs: SpeechDatasets,
    parts: Sequence[Rows],
    max_rows: int | None,
    room: int,
    between: Callable[[], None],
) -> dict[str, float]:
    """Every rank gets every transcript, and so the same rates. `room` is the most tokens of a document."""
    utterances: Iterator[Any] = (each for row in evaluation_rows(parts, max_rows) for each in row)
    sums, network = np.zeros(len(Errors._fields), np.int64), machine.network
    longest, network.longest_document = network.longest_document, max(network.longest_document, room)
    try:
        while group := list(islice(utterances, _CLIPS_PER_HAND * machine.loader.dealing.dp_size)):
            texts = _transcripts(machine, inputs, group, room, between)
            sums += count_errors([each.text for each in group], texts, inputs.config.data.audio.normalise_text)
    finally:
        network.longest_document = longest
    return Errors(*sums.tolist()).rates()


def _transcripts(
    machine: Machine, inputs: SpeechDatasets, utterances: list[Utterance], room: int, between: Callable[[], None]
) -> list[str]:
    tokenizer: Any = inputs.tokenizer
    listener, dealing, requests = inputs.assembly.listener, machine.loader.dealing, []
    for utterance in utterances:
        ids, begins = utterance.read()[0].tolist(), utterance.heard.frames + 1
        reference = ids[begins:]
        # A model that has not learnt to stop would otherwise fill the whole room.
        requests.append(Request(ids[:begins], reference, min(2 * len(reference) + _SPARE_TOKENS, room - begins)))
    mine = range(dealing.dp_rank, len(utterances), dealing.dp_size)
    heard = dict(zip(mine, listener.hear([utterances[at] for at in mine]), strict=True))
    found = greedy(
        machine.engine, machine.loader, requests, SpecialTokens.of(tokenizer).end,
        lambda batch, numbers: listener.with_frames(batch, [heard[at][0] for at in numbers]), between,
    )  # fmt: skip
    return [tokenizer.decode(ids, skip_special_tokens=True) for ids in found]
