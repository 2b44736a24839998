"""How a template opens and closes the assistant's turn, learned from a few probe chats.

The opening is the generation prompt. The close is the token at which generation stops, which is one of:

- the end-of-turn token, such as `<|im_end|>`, or a call's own, such as `<|call|>`;
- the token that opens the next speaker's turn, in a template that has no end-of-turn token;
- the tokenizer's EOS, in a template that has neither.

The last two are not in the text of a chat that ends with the answer, so they are appended to it.
"""

import re
from difflib import SequenceMatcher
from functools import cached_property, lru_cache
from os.path import commonprefix
from typing import NamedTuple

from samestep.data.examples import REASONING_KEYS
from samestep.data.rendering import MARK, Renderer, mark, marked, marked_exchange

# Matches a control token, even one that the tokenizer splits into several tokens.
_TAG = r"<[^<>\s]+>|\[/?[A-Z_]+\]"


class Opening(NamedTuple):
    """Where the generation prompt lies in the text before an answer."""

    at: int
    shared: str  # what the text and the prompt have in common from there on
    prompt: tuple[str, ...]  # the prompt from there on, in pieces


def _text_after(text: str, start: str) -> str | None:
    """The text between the mark `start` and the next mark."""
    _, separator, rest = text.rpartition(start)
    return MARK.split(rest, maxsplit=1)[0] if separator else None


class TurnFormat:
    def __init__(self, renderer: Renderer) -> None:
        tokenizer, self._probe = renderer.tokenizer, renderer.probe
        self._eos: str = tokenizer.eos_token or ""
        added = {token.content for token in tokenizer.added_tokens_decoder.values() if token.content.strip()}
        named = set(map(str, tokenizer.special_tokens_map.values()))
        self._added = {token for token in added if token in named or token in renderer.source}
        tag = "|".join([*map(re.escape, sorted(self._added, key=len, reverse=True)), _TAG])
        self._tag, self._piece = re.compile(tag), re.compile(rf"{tag}|\w+|.", re.DOTALL)
        self.opening = lru_cache(1024)(self._opening)

        chat = [marked(role, index) for index, role in enumerate(["user", "assistant"] * 2)]
        short, long = self._probe(chat[:2], must_work=True), self._probe(chat)
        prompt = _text_after(self._probe(chat[:1], prompt=True, must_work=True), mark(0)) or ""
        self._prompts = {"user": self._pieces(prompt), "tool": self._prompt_after_result()}
        leads = [_text_after(text, mark(0)) or "" for text in (short, long)]
        self._substitutes = self._find_prompt_substitutes(leads, prompt == _text_after(self._probe(chat[:1]), mark(0)))

        self._stops: list[str] = []
        #: Whether the template writes a token at which generation can stop.
        self.has_stop = True
        # the text after a last turn, by whether it has tool calls
        self._closers = {False: _text_after(short, mark(1)) or "", True: ""}
        self._appended = {False: "", True: ""}
        self._learn_answer_stop(self._closers[False], _text_after(long, mark(1)))
        self._learn_call_stop()
        self._stop = re.compile("|".join(map(re.escape, filter(None, [*self._stops, self._eos]))) or "(?!)")

        self.writes_text_with_calls = mark(1) in self._probe([chat[0], marked_exchange()[1] | {"content": mark(1)}])
        special = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        self.control_tokens = special & {*self._prompts["user"], *self._pieces(self._closers[False]), *self._stops}

    @cached_property
    def stops(self) -> list[str]:
        """The tokens at which generation should stop. The first ends a plain answer.

        A token is left out if it also occurs inside a turn, after the reasoning or between two tool calls.
        """
        question, calling, _ = marked_exchange()
        turns = [
            marked("assistant", 1) | dict.fromkeys(REASONING_KEYS, mark(2)),
            calling | {"tool_calls": calling["tool_calls"] * 2},
        ]
        inside = "".join(text for turn in turns for text in MARK.split(self._probe([question, turn]))[6:-1:3])
        first, *others = self._stops
        return list(dict.fromkeys(filter(None, [first, *(stop for stop in others if stop not in inside)])))

    def appended(self, has_calls: bool) -> str:
        """The stop token that the model generates after a last turn, if the template does not write it."""
        return self._appended[has_calls]

    def closing(self, tail: str, has_calls: bool) -> tuple[str, str]:
        """Return the generated part of `tail`, the text after an answer, and its stop token if it has one."""
        if stop := self._stop.search(tail):
            return tail[: stop.end()], stop[0]
        return "".join(commonprefix([self._pieces(tail), self._pieces(self._closers[has_calls])])), ""

    def start(self, text: str, at: int, prompt: tuple[str, ...]) -> tuple[int, str]:
        """Return where generation starts after the prompt at `at`, and any end of the prompt that is missing."""
        missing = ""
        for number, piece in enumerate(prompt):
            if not text.startswith(piece, at):
                missing = "".join(prompt[number:])
                break
            at += len(piece)
        for substitute in self._substitutes.get(bool(missing), ()):
            if match := substitute.match(text, at):
                return match.end(), missing
        return at, missing

    def _opening(self, before: str, speaker: str) -> Opening | None:
        """Find the generation prompt in `before`, the template's text between the previous message and the answer."""
        prompt, pieces = self._prompts.get(speaker) or self._prompts["user"], self._pieces(before)
        if before.startswith(prompt_text := "".join(prompt)):
            return Opening(0, prompt_text, prompt)
        at, skipped, size = SequenceMatcher(None, pieces, prompt, autojunk=False).find_longest_match()
        shared = "".join(pieces[at : at + size])
        if size and (at == 0 or re.search(r"\w", shared)):
            return Opening(len("".join(pieces[:at])), shared, prompt[skipped:])
        return Opening(0, "", ()) if speaker == "assistant" or not prompt_text.strip() else None

    def _pieces(self, text: str) -> tuple[str, ...]:
        """Split text into control tokens and words, so that `<think>` and `</think>` do not compare as similar."""
        return tuple(self._piece.findall(text))

    def _prompt_after_result(self) -> tuple[str, ...]:
        """The generation prompt after a tool result, without the tool name and call id that some templates add."""
        exchanges = marked_exchange(), marked_exchange("find", "z9y8x7w6v")
        prompts = [self._pieces(_text_after(self._probe(chat, prompt=True), mark(2)) or "")[::-1] for chat in exchanges]
        return tuple(commonprefix(prompts))[::-1]

    def _find_prompt_substitutes(self, leads: list[str], has_no_prompt: bool) -> dict[bool, list[re.Pattern[str]]]:
        """Patterns for text that replaces the generation prompt before an answer, such as an empty reasoning block.

        The model never generates that text. The key is whether the rendered chat departs from the prompt before its
        end.
        """
        substitutes: dict[bool, list[re.Pattern[str]]] = {}
        for lead in dict.fromkeys(leads):
            at, missing = 0, False
            for piece in self._prompts["user"]:
                if missing := not lead.startswith(piece, at):
                    break
                at += len(piece)
            if lead[at:].strip() and (missing or has_no_prompt):
                substitutes.setdefault(missing, []).append(re.compile(re.escape(lead[at:]) + r"\n*" * missing))
        return substitutes

    def _learn_answer_stop(self, last: str, earlier: str | None) -> None:
        """`last` is the text after a last answer, and `earlier` the text between an answer and the next question."""
        earlier = last if earlier is None else earlier
        if not last.strip():
            stop = self._next_turn_token(last, earlier, has_calls=False)
            self.has_stop = bool(stop)
            self._stops.append(stop or self._eos)
            if not stop:
                self._appended = dict.fromkeys(self._appended, self._eos)
        elif earlier.startswith(last.rstrip()):
            self._stops.append(self._last_tag(last) or last.rstrip())
        else:  # the last turn ends differently, such as with an EOS after the end-of-turn token
            known = {self._eos, *self._tag.findall("".join(self._prompts["user"]))[:1]}
            for closer in (last, earlier):
                tags = self._tag.findall(closer) or [commonprefix([last, earlier]).rstrip()]
                self._stops.append(next((tag for tag in tags if tag in known), tags[0]))

    def _learn_call_stop(self) -> None:
        exchange = marked_exchange()
        last, earlier = (_text_after(self._probe(chat), mark(1, 1)) for chat in (exchange[:2], exchange))
        if last is None:
            return
        self._closers[True] = last.rstrip()
        if self.has_stop and self._appended[False]:
            self._stops.append(self._next_turn_token(last, earlier or "", has_calls=True))
            self._appended[True] = self._appended[True] or self._appended[False]
        elif self.has_stop and not any(stop in last for stop in filter(None, [*self._stops, self._eos])):
            self._stops += self._tag.findall(last)[-1:]

    def _next_turn_token(self, last: str, earlier: str, has_calls: bool) -> str:
        """The token that opens the next turn, if there is one."""
        rest = earlier.removeprefix(last)
        if not (tag := self._tag.match(rest, len(rest) - len(rest.lstrip()))):
            return ""
        self._appended[has_calls] = rest[: tag.end()]
        return tag[0]

    def _last_tag(self, closer: str) -> str:
        tags = self._tag.findall(closer)
        return self._eos if self._eos in tags else ["", *tags, *(tag for tag in tags if tag in self._added)][-1]
