"""Chat templates in the manner of well-known families, none with generation tags, and a tokenizer for them."""

from samestep.models.tokenizer import byte_tokenizer

SPECIAL = ["<|im_start|>", "<|im_end|>", "<|head|>", "<|/head|>", "<|eot|>", "<turn>", "</turn>"]

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
LLAMA3 = (
    "{{ bos_token }}{{ strftime_now('%d %b %Y') }}"
    "{% for m in messages %}<|head|>{{ m.role }}<|/head|>\n\n{{ m.content | trim }}<|eot|>{% endfor %}"
    "{% if add_generation_prompt %}<|head|>assistant<|/head|>\n\n{% endif %}"
)
# The system text goes into the last user turn, so the start of a chat does not render as a prefix.
MISTRAL = (
    "{{ bos_token }}{% set system = messages[0].content if messages[0].role == 'system' else '' %}"
    "{% for m in messages %}{% if m.role == 'user' %}[INST] {{ system + ' ' if system and loop.revindex <= 2 }}"
    "{{ m.content }}[/INST]{% elif m.role == 'assistant' %}{{ m.content | trim }}{{ eos_token }}{% endif %}{% endfor %}"
)
GEMMA = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('No system role') }}"
    "{% endif %}<turn>{{ 'model' if m.role == 'assistant' else m.role }}\n{{ m.content | trim }}</turn>\n{% endfor %}"
    "{% if add_generation_prompt %}<turn>model\n{% endif %}"
)
# Reasoning is kept in the last turn only.
QWEN3 = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}"
    "{% set parts = m.content.split('</think>') %}{% if loop.last %}<think>"
    "{{ m.reasoning_content or (parts[0].replace('<think>', '') if parts | length > 1 else '') }}</think>{% endif %}"
    "{{ parts[-1] }}{% for call in m.tool_calls or [] %}<call>{{ call.function | tojson }}</call>{% endfor %}"
    "{% else %}{{ m.content }}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
HANDMADE = (
    "{% for m in messages %}### {{ m.role | title }}:\n{{ m.content }} END\n\n{% endfor %}"
    "{% if add_generation_prompt %}### Assistant:\n{% endif %}"
)
# No token ends a turn: the next speaker's begins where it ends.
GLM = (
    "{% for m in messages %}{{ '<|head|>' if m.role == 'user' else '<turn>' }}{{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %}<turn>{% endif %}"
)
# The switch of a model that reasons.
SWITCHED = "{% if enable_thinking is false %}No thoughts. {% endif %}{{ persona }}" + CHATML


def tokenizer_with(template):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(SPECIAL, special_tokens=True)
    tokenizer.chat_template = template
    return tokenizer
