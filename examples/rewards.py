"""The reward function of grpo.yaml."""


def starts_right(completions, reference, **columns):
    """For a chat, each completion is a list with the assistant's message."""
    return [float(chat[0]["content"].startswith(right)) for chat, right in zip(completions, reference, strict=True)]
