"""Extracts a record's images and audio, so that the dataset formats for text can read the rest."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

from samestep.data import pairs
from samestep.data.examples import BadRecord, Chat, Example, Pair, Text
from samestep.data.formats import Format, column_key, to_example
from samestep.data.locations import File
from samestep.data.messages import from_json
from samestep.errors import first_line
from samestep.modalities import images
from samestep.modalities.audio import clips
from samestep.modalities.places import BadMedia, as_file, beside, check_unchanged, portable

#: In a message's text, these private-use characters mark where an image or a clip belongs.
SLOTS = {"image": "\U000f0002", "audio": "\U000f0003"}
ROLES = {"images": "image", "audio": "audio"}
_COLUMNS = {"image": ("images", "image"), "audio": ("audio", "audios")}
_PARTS = {"image": "image", "image_url": "image", "audio": "audio", "audio_url": "audio"}
_SIDES, _PROMPTS = ("chosen", "rejected"), {"prompt", "messages", "conversations", "instruction"}
_TURNS = ("messages", "conversations", "prompt", "completion", *_SIDES)
# While a record's format is read, each slot is followed by its index in `ExtractedMedia.parts`.
_INDEX_END = "\U000f0004"
_PART_INDEX = re.compile(f"(?<=[{''.join(SLOTS.values())}])([0-9]+){_INDEX_END}")
NAME_THE_COLUMN = "if they are in a column of another name, set data.columns.images or data.columns.audio"


@dataclass(frozen=True)
class Medium:
    kind: str
    file: str | bytes  # a path as the record gives it, or the file's bytes
    offset: Any = None
    duration: Any = None
    stamp: Sequence[str] = ()  # from `places.stamp_of`, once the file has been prepared

    def content(self, manifest: File) -> bytes:
        """The bytes of an image. Reading stops once a file is known to be too large."""
        if isinstance(self.file, bytes):
            return self.file
        try:
            with self.place(manifest).open() as stream:
                return b"".join(islice(iter(partial(stream.read, 1 << 20), b""), (images.MAX_FILE_BYTES >> 20) + 1))
        except FileNotFoundError:
            raise BadMedia(f"{self._description(manifest)} does not exist") from None
        except OSError as error:
            cause = error.strerror or first_line(error)
            raise BadMedia(f"{self._description(manifest)} cannot be read: {cause}") from None

    def place(self, manifest: File) -> File:
        return File(beside(manifest.path, str(self.file)))

    def image(self, manifest: File) -> Any:
        content = self.content(manifest)
        if self.stamp:
            check_unchanged(self.place(manifest).path, self.stamp)
        return images.decode(content, self._description(manifest))

    def clip(self, manifest: File) -> clips.Clip:
        return replace(clips.read_clip(self.file, self.offset, self.duration, manifest=manifest.path), stamp=self.stamp)

    def _description(self, manifest: File) -> str:
        return f"its {self.kind}" if isinstance(self.file, bytes) else f"the {self.kind} file {self.place(manifest)}"


class MediaRecord(NamedTuple):
    examples: list[Example]  # one, or a pair's chosen and rejected side
    media: list[Medium]  # in the order of their slots; a pair's sides share them
    format_name: str
    unused_columns: set[str]
    remarks: list[str]


@dataclass
class ExtractedMedia:
    """A record, split into its media and the `rest`."""

    rest: Any
    columns: dict[str, str]
    listed: dict[str, list[Medium]] = field(default_factory=dict)  # from the media columns, by kind
    parts: list[tuple[str, Medium | None]] = field(default_factory=list)  # from the messages; None: the next listed
    left_out: set[str] = field(default_factory=set)  # media columns that data.columns does not name
    lenient: bool = False  # treat an invalid file reference as an empty file

    @classmethod
    def of(cls, record: Any, columns: Mapping[str, str], lenient: bool = False) -> "ExtractedMedia":
        if isinstance(record, BadRecord):
            raise record
        others = {role: name for role, name in columns.items() if role not in (*ROLES, "offset", "duration")}
        extracted = cls(record, others, lenient=lenient)
        if not isinstance(record, dict):
            return extracted
        extracted.rest, keys = dict(record), {column_key(key): key for key in record}

        def key_of(role: str) -> Any:
            return keys.get(column_key(columns.get(role, role)))

        if not columns and not lenient and (record.get(key_of("videos")) or record.get(key_of("video"))):
            raise BadRecord("samestep cannot train on video; set data.columns to train on the rest")
        named = set(map(column_key, columns.values()))
        only_named = others and columns.keys() & ROLES.keys()
        for role, kind in ROLES.items():
            media_keys = [keys[name] for name in _COLUMNS[kind] if name in keys and name not in named]
            if role in columns or only_named:
                for key in media_keys:
                    extracted.left_out.add(column_key(key))
                    del extracted.rest[key]
                media_keys = [key_of(role)] if role in columns and key_of(role) in extracted.rest else []
            for key in media_keys:
                values = _values(extracted.rest.pop(key))
                extracted.listed.setdefault(kind, []).extend(extracted._medium(kind, value) for value in values)
        if "audio" in extracted.listed:
            times = [extracted.rest.pop(key_of(role), None) for role in ("offset", "duration")]
            if len(listed := extracted.listed["audio"]) == 1:
                listed[0] = replace(listed[0], offset=times[0], duration=times[1])
            elif listed and times[0]:
                raise BadRecord(f"an offset is for one clip, and the record has {len(listed)}")
        for role in _TURNS:
            if isinstance(turns := extracted.rest.get(key_of(role)), str) and role in _TURNS[:2]:
                turns = from_json(turns, role)
            if isinstance(turns, list):
                extracted.rest[key_of(role)] = [extracted._turn(turn) for turn in turns]
        request = extracted.rest.get(key_of("input"))  # OpenAI's preference format has its prompt there
        if isinstance(request, dict) and isinstance(turns := request.get("messages"), list):
            extracted.rest[key_of("input")] = request | {"messages": [extracted._turn(turn) for turn in turns]}
        return extracted

    def named_files(self) -> list[Medium]:
        """The media that are given by a path."""
        media = chain(*self.listed.values(), (medium for _, medium in self.parts))
        return [medium for medium in media if medium and isinstance(medium.file, str)]

    def parse(self, as_chat: bool, as_pair: bool, formats: Sequence[Format] = ()) -> MediaRecord:
        """With `as_chat`, a plain text that has media becomes a chat, in which the media have slots."""
        rest, keys = self.rest, {column_key(key): key for key in self.rest} if isinstance(self.rest, dict) else {}
        if as_pair and "question" in keys and self.listed and not self.columns and not keys.keys() & _PROMPTS:
            rest = {"prompt" if key == keys["question"] else key: value for key, value in rest.items()}  # RLAIF-V's
        example, record_format, unused = to_example(rest, self.columns, formats or (pairs.FORMATS if as_pair else ()))
        sides = [example.chosen, example.rejected] if isinstance(example, Pair) else [example]
        remarks = list(pairs.remarks(example)) if isinstance(example, Pair) else []
        if record_format.required == _SIDES and any(self.listed.values()):
            # The media are the whole prompt, so words that both answers begin with still belong to the answers.
            sides = [replace(side, trained_from=0) if isinstance(side, Text) else side for side in sides]
            remarks = [remark for remark in remarks if not (self.listed.get("audio") and "no prompt" in remark)]
        examples, media = zip(*(self._with_media(side, as_chat) for side in sides), strict=True)
        if media[0] != media[-1]:
            raise BadRecord("chosen and rejected have different images or clips, and those belong to the prompt")
        name = " and ".join([record_format.name, *dict.fromkeys(medium.kind for medium in media[0])])
        return MediaRecord(list(examples), media[0], name, unused | self.left_out, remarks)

    def _with_media(self, example: Example, as_chat: bool) -> tuple[Example, list[Medium]]:
        if isinstance(example, Chat):
            return self._with_slots(example)
        media = self._in_order(self.parts)
        if media and not isinstance(example, Text):
            raise BadRecord(f"token ids leave no way to place its {media[0].kind}; give messages")
        if as_chat and self.listed and isinstance(example, Text) and (media or example.trained_from is not None):
            prompt_end = example.trained_from or 0
            turns = {"user": example.text[:prompt_end], "assistant": example.text[prompt_end:]}
            return self._with_slots(Chat([{"role": role, "content": text} for role, text in turns.items()], [0.0, 1.0]))
        return example, media

    def _in_order(self, parts: list[tuple[str, Medium | None]]) -> list[Medium]:
        """The media of `parts`, where a part without a file takes the next from its column; then the other columns'."""
        waiting = {kind: list(media) for kind, media in self.listed.items()}
        for kind in dict(parts):
            bare, in_column = parts.count((kind, None)), len(waiting.get(kind, ()))
            if bare != in_column:
                raise BadRecord(f"its messages have {bare} {kind} parts without a file, and its column has {in_column}")
        placed = [medium or waiting[kind].pop(0) for kind, medium in parts]
        return placed + [medium for media in waiting.values() for medium in media]

    def _with_slots(self, chat: Chat) -> tuple[Chat, list[Medium]]:
        """Give the chat one slot for each image and clip, and return those in the order of their slots."""
        indices = [int(index) for message in chat.messages for index in _PART_INDEX.findall(message["content"])]
        parts = [self.parts[index] for index in indices if index < len(self.parts)]
        media = self._in_order(parts)
        messages = [message | {"content": _PART_INDEX.sub("", message["content"])} for message in chat.messages]
        for kind, slot in SLOTS.items():
            count = sum(medium.kind == kind for medium in media)
            if count and kind not in dict(parts):
                for message in messages:  # as LLaVA's data marks them
                    message["content"] = message["content"].replace(f"<{kind}>", slot)
                first = next((message for message in messages if message["role"] == "user"), None)
                if first and not any(slot in message["content"] for message in messages):
                    first["content"] = slot * count + first["content"]
            if (places := sum(message["content"].count(slot) for message in messages)) != count:
                raise BadRecord(f"its messages have {places} places for an {kind}, and it has {count}")
            if any(slot in message["content"] for message in messages if message["role"] == "assistant"):
                raise BadRecord(f"an assistant's turn holds an {kind}, and a model learns to give text only")
        return replace(chat, messages=messages), media

    def _turn(self, turn: Any) -> Any:
        if not isinstance(turn, dict):
            return turn
        key = next((key for key in turn if column_key(key) in ("content", "value") and turn[key] is not None), None)
        return turn | {key: list(map(self._part, turn[key]))} if isinstance(turn.get(key), list) else turn

    def _part(self, part: Any) -> Any:
        if not isinstance(part, dict) or (kind := _PARTS.get(str(part.get("type")))) is None:
            return part
        keys = ("bytes", "base64", "path", "url", kind, f"{kind}_url")
        self.parts.append((kind, self._medium(kind, part) if any(part.get(key) is not None for key in keys) else None))
        # Equal parts get the same index, so that a prompt which both sides of a pair repeat is still recognized.
        return {"type": "text", "text": f"{SLOTS[kind]}{self.parts.index(self.parts[-1])}{_INDEX_END}"}

    def _medium(self, kind: str, value: Any) -> Medium:
        if kind == "audio" and isinstance(value, dict) and value.get("array") is not None:
            return Medium(kind, b"" if self.lenient else clips.locate(value))
        try:
            return Medium(kind, as_file(value, kind))
        except BadMedia:
            if self.lenient:
                return Medium(kind, b"")
            raise


def with_portable_media(record: Any, columns: Mapping[Any, str]) -> Any:
    """Apply `places.portable` to the media of a record from Python, before it is written to a file in the cache."""

    def turn(value: Any) -> Any:
        if not isinstance(value, Mapping) or not isinstance(parts := value.get("content"), list):
            return value
        return {**value, "content": [portable(part) if isinstance(part, Mapping) else part for part in parts]}

    if not isinstance(record, Mapping):
        return record
    roles, changed = {column_key(name): role for role, name in columns.items()}, dict(record)
    for key, value in record.items():
        if (role := roles.get(column_key(key), column_key(key))) in (*_COLUMNS["image"], *_COLUMNS["audio"]):
            changed[key] = portable(value)
        elif role in _TURNS and isinstance(value, list):
            changed[key] = list(map(turn, value))
    return changed


def _values(cell: Any) -> list[Any]:
    """A column's media as a list. In a CSV file, an empty cell means none, and a JSON list several."""
    if isinstance(cell, str) and cell.startswith(('["', "[{", "[]")):
        cell = from_json(cell, "a list of files")
    return cell if isinstance(cell, list) else [] if cell is None or cell == "" else [cell]
