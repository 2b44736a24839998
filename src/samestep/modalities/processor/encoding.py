"""Encodes a record with media: its token ids, with the processor's placeholders expanded, and their loss weights."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from samestep.config.schema.audio import Audio
from samestep.data.encoder import Encoder, Rendered
from samestep.data.examples import BadRecord, Text, Tokens
from samestep.data.locations import File
from samestep.data.template import ChatTemplate, single_tokens
from samestep.errors import InputError, reraise_as
from samestep.modalities.audio.filters import LengthFilter
from samestep.modalities.images import MAX_RECORD_PIXELS
from samestep.modalities.media_records import SLOTS, Medium
from samestep.modalities.places import stamp_of
from samestep.models.processor import Processor

_KINDS = {slot: kind for kind, slot in SLOTS.items()}
_SLOT = re.compile(f"([{''.join(_KINDS)}])")
_MARGIN = 2  # tokens beside a placeholder, which may merge with what a processor writes around it
_EMPTY = Tokens(np.zeros(0, np.int32))


class PartsTemplate(ChatTemplate):
    """A processor's template takes each message's content as a list of parts."""

    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer, as_parts)


def as_parts(content: str) -> list[dict[str, str]]:
    """Some templates, such as Qwen2-Audio's, recognize a part by its key and not by its type."""
    pieces = list(filter(None, _SLOT.split(content))) or [""]
    kinds = [(_KINDS[piece], "") if piece in _KINDS else ("text", piece) for piece in pieces]
    return [{"type": kind, kind: text} for kind, text in kinds]


def stop_token_of(processor: Processor) -> int | None:
    """The token that ends an answer in the processor's chat template."""
    try:
        tokenizer = processor.tokenizer
        stops = PartsTemplate(tokenizer).stops() if tokenizer.chat_template else []
        return next(iter(single_tokens(tokenizer, stops)), None)
    except BadRecord as error:
        raise InputError(f"for a question and its answer, {error}") from None


class PartsEncoder(Encoder):
    @cached_property
    def template(self) -> PartsTemplate:
        if not self.tokenizer.chat_template:
            raise BadRecord("this is a chat, and the processor has no template; set model.chat_template to a file")
        return PartsTemplate(self.tokenizer)


@dataclass(frozen=True)
class ProcessorInput:
    """What the processor needs to compute a record's pixels and audio features during the run."""

    text: str
    media: Sequence[Medium]

    def packed(self) -> bytes:
        """Serialize as a line of JSON, followed by the bytes of the files that the record itself held."""
        media = [vars(m) | {"file": len(m.file)} if isinstance(m.file, bytes) else vars(m) for m in self.media]
        embedded = (medium.file for medium in self.media if isinstance(medium.file, bytes))
        return json.dumps([self.text, media], default=float).encode() + b"\n" + b"".join(embedded)

    @classmethod
    def unpacked(cls, content: bytes) -> "ProcessorInput":
        offset = content.index(b"\n") + 1
        (text, described), media = json.loads(content[:offset]), []
        for fields in described:
            if isinstance(size := fields["file"], int):
                fields["file"], offset = content[offset : offset + size], offset + size
            media.append(Medium(**fields))
        return cls(text, media)


@dataclass(frozen=True)
class Encoded:
    tokens: Tokens
    source: ProcessorInput | None = None
    digest: bytes = b""  # of the media
    unanswered: bool = False  # a medium comes after the last answer that is kept


@dataclass
class MediaEncoder:
    processor: Processor
    audio: Audio
    seq_len: int
    overlong: str

    @cached_property
    def text(self) -> PartsEncoder:
        return PartsEncoder(self.processor.tokenizer)

    def __call__(
        self, example: Any, media: Sequence[Medium], manifest: File, train_on: str, remarks: Counter[str]
    ) -> Encoded:
        """Every file is decoded, so that a bad one is found before the run."""
        processor = self.processor
        for kind in (medium.kind for medium in media if not processor.takes(medium.kind)):
            raise BadRecord(f"this model takes no {kind}")
        if processor.is_whisper and not (len(media) == 1 and isinstance(example, Text) and not example.trained_from):
            raise BadRecord("Whisper learns from records of one audio and its text; name those in data.columns")
        if media and train_on == "all" and not processor.is_whisper:
            raise BadRecord(f"data.train_on = all would train on the placeholders of its {media[0].kind}; use answers")
        if train_on == "each_turn":
            raise BadRecord("data.train_on = each_turn is not possible with a processor; use answers or last_answer")
        rendered = self.text.render(example, train_on, remarks)
        clips = [medium.clip(manifest) for medium in media if medium.kind == "audio"]
        if reason := next(filter(None, (self._drop_reason(clip.seconds) for clip in clips)), None):
            remarks[f"a clip is {reason}, which leaves nothing to train on"] += 1
            return Encoded(_EMPTY)
        samples = [clip.samples(processor.rate) for clip in clips]
        if processor.is_whisper:
            ids = processor.tokenizer(example.text, verbose=False).input_ids
            media, digest = _stamped(media, clips, manifest)
            return Encoded(Tokens(np.array(ids, np.int32)), ProcessorInput("", media), digest)
        (tokens,) = self.text.encode([rendered])
        if not isinstance(rendered, Rendered) or not rendered.complete:
            return Encoded(tokens)
        if (count := int(np.isin(tokens.ids, list(processor.placeholders)).sum())) != len(media):
            raise BadRecord(
                f"it has {len(media)} images and clips, and the chat template's text has {count} tokens for one; "
                + ("a message spells out such a token" if count > len(media) else "set model.chat_template")
            )
        images = _decode_images(media, manifest)
        with reraise_as(BadRecord, "the processor refuses it", Exception):  # such as for an image of an extreme shape
            ids = processor([rendered.text], [images], samples)["input_ids"][0].numpy().astype(np.int32)
        weights, media_end = aligned(tokens, ids, processor.placeholders)
        if media_end > self.seq_len:  # a cut would go through an image, so the record is dropped
            weights[:] = 0
        media, digest = _stamped(media, clips, manifest)
        source = ProcessorInput(rendered.text, media) if media else None
        unanswered = bool(media) and not weights[media_end : self.seq_len].any()
        return Encoded(Tokens(ids, weights), source, digest, unanswered)

    def _drop_reason(self, seconds: float) -> str | None:
        lengths, longest = LengthFilter(self.audio), self.processor.longest_seconds
        if not lengths.keeps(seconds):
            return next(iter(lengths.dropped))
        if longest is None or seconds / min(1, *self.audio.speeds) <= longest:
            return None
        if self.overlong == "error":
            raise BadRecord(
                f"a clip of {seconds:.1f} s is longer than the {longest:g} s that the model hears; split it"
            )
        return f"longer than the {longest:g} s that the model hears" + " at the slowest speed" * (seconds <= longest)


def _decode_images(media: Sequence[Medium], manifest: File) -> list[Any]:
    decoded, pixels = [], 0
    for image in (medium.image(manifest) for medium in media if medium.kind == "image"):
        if (pixels := pixels + image.width * image.height) > MAX_RECORD_PIXELS:
            raise BadRecord(f"its images have more than the {MAX_RECORD_PIXELS:,} pixels that one record may have")
        decoded.append(image)
    return decoded


def _stamped(media: Sequence[Medium], clips: Sequence[Any], manifest: File) -> tuple[list[Medium], bytes]:
    """Return the media with their files' stamps, and a hash of their content."""
    stamped, digest = [], hashlib.sha256(repr([(clip.first, clip.count) for clip in clips]).encode())
    for medium in media:
        if isinstance(medium.file, bytes):
            digest.update(hashlib.sha256(medium.file).hexdigest().encode())
        else:
            medium = replace(medium, stamp=stamp_of(medium.place(manifest).path))
            digest.update(medium.stamp[0].encode())
        stamped.append(medium)
    return stamped, digest.digest()


def aligned(written: Tokens, expanded: np.ndarray, placeholders: set[int]) -> tuple[np.ndarray, int]:
    """Return the loss weights of `expanded`, and the position after its last placeholder.

    `expanded` is `written` after the processor has expanded each placeholder into many tokens. The text between
    the placeholders is located in it, in order.
    """
    assert written.weights is not None
    ids, weights, position = written.ids, np.zeros(len(expanded)), 0
    edges = [-1, *np.flatnonzero(np.isin(ids, list(placeholders))).tolist(), len(ids)]
    for before, after in pairwise(edges):
        trained = before + 1 + np.flatnonzero(written.weights[before + 1 : after])
        low = trained.min(initial=before + 1 + _MARGIN * (before >= 0))
        high = (trained + 1).max(initial=max(low, after - _MARGIN * (after < len(ids))))
        if (offset := _find(expanded, ids[low:high], position)) is not None:
            position = offset + high - low
            weights[offset:position] = written.weights[low:high]
        elif len(trained):
            raise BadRecord("the processor changes the text of an answer, so its tokens cannot be found")
    if len(edges) == 2:
        return weights, 0
    if not len(positions := np.flatnonzero(np.isin(expanded, list(placeholders)))):
        raise BadRecord("the processor gives its image or clip no token, as it is too small")
    return weights, int(positions[-1]) + 1


def _find(ids: np.ndarray, part: np.ndarray, start: int) -> int | None:
    if not len(part):
        return None
    firsts = start + np.flatnonzero(ids[start:] == part[0])
    return next((offset for offset in firsts.tolist() if np.array_equal(ids[offset : offset + len(part)], part)), None)
