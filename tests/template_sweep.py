"""Every chat template that TRL ships, on a set of chats, judged without samestep's way of finding the answers.

`python tests/template_sweep.py` prints the counts that docs/data.md gives.

Each chat is prepared with a byte tokenizer and with SmolLM2's BPE tokenizer. The targets must contain all of the
model's words and no one else's, begin where the generation prompt ends, and end with the family's stop token.

94 of TRL 1.20's 202 templates are `_training` variants with generation tags. In the 639 cases where such a variant
renders the same text, its tags agree with the targets except at the edges of a turn. The tags include white space,
an EOS after the stop token, and think tags that the prompt writes. They omit Laguna's reasoning, and a header that
DiffusionGemma's prompt does not write.
"""

import json
import re
from collections import Counter, defaultdict
from datetime import datetime
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from transformers import AutoTokenizer
from transformers.utils.chat_template_utils import render_jinja_template

from samestep.data.encoder import Encoder
from samestep.data.examples import BadRecord
from samestep.data.formats import to_example
from samestep.models.tokenizer import byte_tokenizer

FOLDER = Path(find_spec("trl").origin).with_name("chat_templates")
NAMES = sorted(file.stem for file in FOLDER.glob("*.jinja"))
BPE = "HuggingFaceTB/SmolLM2-135M-Instruct"

#: By the start of a template's name, the tokens at which its models stop, read off the templates. The first counts.
STOPS = {
    "cohere": ["<|END_OF_TURN_TOKEN|>"],
    "deepseek": ["<｜end▁of▁sentence｜>"],  # noqa: RUF001
    "diffusion_gemma": ["<turn|>", "<|tool_response>"],
    "gemma4": ["<turn|>", "<|tool_response>"],
    "gemma": ["<end_of_turn>"],
    "glm": ["<|user|>", "<|observation|>"],
    "gptoss": ["<|return|>", "<|end|>", "<|call|>"],
    "idefics": ["<end_of_utterance>"],
    "inkling": ["<|content_model_end_sampling|>"],
    "laguna": ["</assistant>"],
    "llama": ["<|eot_id|>"],
    "llava": ["</s>"],
    "mistral": ["EOS"],
    "muse": ["<|eot|>"],
    "olmo": ["<|im_end|>", "EOS"],
    "phi3": ["<|end|>"],
    "phi4_mini": ["<|end|>"],
    "smolvlm": ["<end_of_utterance>"],
    "": ["<|im_end|>"],
}

PARAMETERS = {
    "type": "object",
    "properties": {"port": {"type": "string", "description": "A port."}},
    "required": ["port"],
}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "Given0", "parameters": PARAMETERS}}]


# The model says the words `Said` and `Thought`, and all others write `Given`, each with a number of its own.
def user(number):
    return {"role": "user", "content": f"Given{number} Zoë?"}


def answer(number, **more):
    return {"role": "assistant", "content": f"Said{number} 🙂."} | more


def calls(*numbers, **more):
    functions = {f"call0000{n}": {"name": "tide", "arguments": {"port": f"Said{n}"}} for n in numbers}
    made = [{"id": key, "type": "function", "function": function} for key, function in functions.items()]
    return {"role": "assistant", "content": "", "tool_calls": made} | more


def result(number):
    return {"role": "tool", "name": "tide", "tool_call_id": f"call0000{number}", "content": f"Given{number}"}


def thinks(number):
    return {"reasoning_content": f"Thought{number}"}


def inline(number):
    return {"content": f"<think>\nThought{number}\n</think>\n\nSaid{number}"}


CHATS = {
    "plain": {"messages": [user(1), answer(2)]},
    "system": {"messages": [{"role": "system", "content": "Given1"}, user(2), answer(3)]},
    "multi-turn": {"messages": [user(2), answer(3), user(4), answer(5)]},
    "reasoning": {"messages": [user(1), answer(2, **thinks(2)), user(3), answer(4, **thinks(4))]},
    "inline reasoning": {"messages": [user(1), answer(2, **inline(2)), user(3), answer(4, **inline(4))]},
    "one call": {"tools": TOOLS, "messages": [user(1), calls(2), result(2), answer(3)]},
    "parallel calls": {"tools": TOOLS, "messages": [user(1), calls(2, 3), result(2), result(3), answer(4)]},
    "call with text": {"tools": TOOLS, "messages": [user(1), calls(2, content="Said3"), result(2), answer(4)]},
    "call without tools": {"messages": [user(1), calls(2), result(2), answer(3)]},
    "ends with a call": {
        "tools": TOOLS,
        "messages": [user(1), calls(2), result(2), answer(3), user(4), calls(5, **thinks(5))],
    },
}
WORD = re.compile(r"(?:Said|Thought|Given)\d+")
# Where TRL's tags may differ, apart from white space. They include what a generation prompt writes, and an EOS after
# the stop token. They leave out the token that hands over, Laguna's reasoning, and a header that no prompt writes.
ONLY_TRLS = r"(<think>)?</think>|<\|channel>thought|<\|eos\|>"
ONLY_OURS = r"<\|user\|>|<\|observation\|>|<think>\nThought\d\n</think>|<\|turn>model"


class Trained(NamedTuple):
    text: str
    stretches: list  # of characters, from and to
    remarks: set
    ids: list
    weights: list

    @property
    def targets(self):
        return [self.text[start:end] for start, end in self.stretches]


def source(name):
    """With the date that samestep gives templates."""
    written = (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")
    today = datetime(2026, 1, 1)
    return re.sub(r"""strftime_now\((["'])(.*?)\1\)""", lambda call: repr(today.strftime(call[2])), written)


def encoder_for(name, tokenizer):
    tokenizer.chat_template = source(name)
    return Encoder(tokenizer)


def train(encoder, record, train_on="answers"):
    remarks = Counter()
    rendered = encoder.render(to_example(record, {})[0], train_on, remarks)
    (tokens,) = encoder.encode([rendered])
    offsets = encoder.tokenizer(rendered.text, add_special_tokens=False, return_offsets_mapping=True).offset_mapping
    runs = groupby(zip(offsets, tokens.weights > 0, strict=True), key=lambda pair: pair[1])
    places = [[offset for offset, _ in run] for is_target, run in runs if is_target]
    stretches = [(run[0][0], run[-1][1]) for run in places]
    return Trained(rendered.text, stretches, set(remarks), tokens.ids.tolist(), tokens.weights.tolist())


def with_json_arguments(messages):
    def quoted(call):
        return call | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}}

    return [m | {"tool_calls": list(map(quoted, m["tool_calls"]))} if "tool_calls" in m else m for m in messages]


def with_parts(messages):
    return [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]


def by_transformers(tokenizer, record, messages, **options):
    try:
        options |= {"tools": record.get("tools"), **record.get("chat_template_kwargs", {})}
        return tokenizer.apply_chat_template(messages, **{"tokenize": False} | options)
    except Exception:
        return ""


def faithful(tokenizer, record):
    """The messages in a form in which transformers renders every word but the reasoning, and that text."""
    words = {word for word in WORD.findall(json.dumps(record)) if not word.startswith("Thought")}
    for form in (list, with_json_arguments, with_parts):
        text = by_transformers(tokenizer, record, messages := form(record["messages"]))
        if words <= set(WORD.findall(text)):
            return messages, text
    return None, ""


def stops_of(name, tokenizer):
    stops = next(stops for family, stops in STOPS.items() if name.startswith(family))
    return [tokenizer.eos_token if stop == "EOS" else stop for stop in stops]


def check(name, encoder, record, found, messages, text):
    """Of a chat that transformers renders faithfully, with a token per byte."""
    tokenizer, stops = encoder.tokenizer, stops_of(name, encoder.tokenizer)
    said = set(WORD.findall(json.dumps([m for m in record["messages"] if m["role"] == "assistant"])))
    written, trained = set(WORD.findall(found.text)), set(WORD.findall("|".join(found.targets)))
    assert trained == said & written, "the targets have all of the model's words, and no one else's"
    assert said <= written or any("reasoning" in remark for remark in found.remarks), "reasoning is lost silently"

    if written == set(WORD.findall(text)):
        assert found.text in [text + stop for stop in ("", *stops)], "the text is transformers' own"
    else:  # with the last answer's reasoning put back
        prompt = by_transformers(tokenizer, record, messages[:-1], add_generation_prompt=True)
        assert found.text.startswith(prompt)
        assert found.text.endswith(record["messages"][-1]["content"] + stops[0])

    for target in found.targets:
        assert WORD.search(target), "a stretch of the template's own text is trained on"
        # Gemma 4 has revisions that write a call's text after its result, and the next answer with no stop between.
        assert target.endswith(tuple(stops)) or ("gemma" in name and target.startswith("Said")), "no stop is trained"
    assert found.targets[-1].endswith(tuple(stops))

    # Where the text begins with the prompt that the model would get, the targets begin exactly at its end.
    inside = {at for start, end in found.stretches for at in range(start, end)}
    for index in (index for index, message in enumerate(messages) if message["role"] == "assistant"):
        prompt = by_transformers(tokenizer, record, messages[:index], add_generation_prompt=True)
        if prompt and found.text.startswith(prompt):
            assert len(prompt) in inside, "the first token after the prompt is no target"
            assert len(prompt) - 1 not in inside, "the prompt's last token is a target"


def check_tokens(encoder, record, by_bytes):
    """With another tokenizer, a token is a target if it holds a character that is one."""
    found, tokenizer = train(encoder, record), encoder.tokenizer
    flags = [False] * len(by_bytes.text)
    for start, end in by_bytes.stretches:
        flags[start:end] = [True] * (end - start)
    text, inside, names = "", [], {"<|bos|>": tokenizer.bos_token, "<|eos|>": tokenizer.eos_token}
    for piece in re.finditer(r"<\|[be]os\|>|.", by_bytes.text, re.DOTALL):
        text += (written := names.get(piece[0], piece[0]))
        inside += [flags[piece.start()]] * len(written)
    expected = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
    assert found.ids == expected.input_ids
    assert found.weights == [any(inside[start:end]) for start, end in expected.offset_mapping]


def tagged_by_trl(name, tokenizer, record, messages):
    """The text of the template's variant with generation tags, and the characters inside the tags."""
    if f"{name}_training" not in NAMES:
        return "", set()
    variables = tokenizer.special_tokens_map | record.get("chat_template_kwargs", {})
    try:
        (text,), (spans,) = render_jinja_template(
            [messages], record.get("tools"), None, source(f"{name}_training"), True, **variables
        )
    except Exception:
        return "", set()
    return text, {at for start, end in spans for at in range(start, end)}


def check_against_trl(found, tagged):
    ours = {at for start, end in found.stretches for at in range(start, end)}
    runs = groupby(enumerate(found.text), key=lambda each: (each[0] in ours, each[0] in tagged))
    for (is_ours, is_theirs), run in runs:
        text = "".join(character for _, character in run).strip()
        if is_ours != is_theirs and text:
            assert re.fullmatch(ONLY_OURS if is_ours else ONLY_TRLS, text), f"TRL's tags differ on {text!r}"


def sweep(name, tokenizers):
    """What became of each chat. A wrong one raises. The first tokenizer has a token per byte."""
    encoder, *others = (encoder_for(name, tokenizer) for tokenizer in tokenizers)
    outcomes = {}
    for kind, record in CHATS.items():
        messages, text = faithful(encoder.tokenizer, record)
        try:
            found = train(encoder, record)
        except BadRecord as error:
            assert messages is None, f"{kind}: transformers renders it faithfully, but {error}"
            outcomes[kind] = "refused"
            continue
        if messages is None:
            assert any("leaves out" in remark for remark in found.remarks), f"{kind}: words are lost silently"
            outcomes[kind] = "trained, with a warning"
            continue
        check(name, encoder, record, found, messages, text)
        for other in others:
            check_tokens(other, record, found)
        if "call" in kind:
            assert train(encoder, record | {"messages": with_json_arguments(record["messages"])}) == found
        theirs, tagged = tagged_by_trl(name, encoder.tokenizer, record, messages)
        if compared := theirs == found.text:
            check_against_trl(found, tagged)
        outcomes[kind] = "trained" + ", with a warning" * bool(found.remarks) + "; as by TRL's tags" * compared
    return outcomes


if __name__ == "__main__":
    both, counts, refused = [byte_tokenizer(), AutoTokenizer.from_pretrained(BPE)], Counter(), defaultdict(list)
    for each in NAMES:
        results = sweep(each, both)
        counts.update(part for outcome in results.values() for part in outcome.split("; "))
        if (kinds := [kind for kind, outcome in results.items() if outcome == "refused"]) and "_training" not in each:
            refused[", ".join(kinds)].append(each)
    print(f"{len(NAMES)} templates, {len(CHATS)} chats: {dict(counts)}")
    for kinds, names in refused.items():
        print(f"refused for {kinds}: {', '.join(names)}")
