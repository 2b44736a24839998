"""Trying the rewards on the records' own answers and on wrong ones, so that a broken reward shows without a model."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle, islice

from samestep.data.prompts import Prompt
from samestep.distributed import World
from samestep.scoring.function import Answer
from samestep.scoring.records import known_mean
from samestep.scoring.scorers import Scorers

_NON_ANSWERS = ("I do not know.", "")


@dataclass(frozen=True)
class Trial:
    """One scorer's values."""

    name: str
    weight: float
    right: list[float | None]  # for the references
    wrong: list[float | None]  # for other records' references, and for texts that answer nothing

    @property
    def problem(self) -> str | None:
        right, wrong = known_mean(self.right), known_mean(self.wrong)
        values = {value for value in (*self.right, *self.wrong) if value is not None}
        if not values:
            return "returns None for every answer" + ", and the records have no reference" * (not self.right)
        if not self.right:
            return None
        if right is None or wrong is None:
            return f"returns None for every {'reference' if right is None else 'wrong answer'}"
        if len(values) == 1:
            return f"gives {right:g} to right and wrong answers alike. That is fine only if it checks their form"
        if (right - wrong) * self.weight <= 0:
            return "does not favor the references over wrong answers"
        return None


def try_scorers(
    scorers: Scorers,
    prompts: Sequence[Prompt],
    encode: Callable[[str], list[int]],
    group_size: int,
    groups_per_call: int,
    world: World,
) -> list[Trial]:
    """The scorers get whole groups, as in training, and raise as they would there."""
    scorers.check(prompts)
    trials = [Trial(name, spec.weight, [], []) for name, spec in scorers.specs.items()]
    groups = [list(islice(_texts_for(prompts, index), group_size)) for index in range(len(prompts))]
    for first in range(0, len(prompts), groups_per_call):
        part = slice(first, first + groups_per_call)
        pairs = zip(prompts[part], groups[part], strict=True)
        answers = [Answer(prompt, text, encode(text)) for prompt, texts in pairs for text in texts]
        scores = scorers.score(answers, world)
        for trial in trials:
            for answer, value in zip(answers, scores[trial.name], strict=True):
                (trial.right if answer.text == answer.prompt.reference else trial.wrong).append(value)
    return trials


def _texts_for(prompts: Sequence[Prompt], index: int) -> Iterator[str]:
    """The prompt's reference if it has one, and then wrong answers without end."""
    own = prompts[index].reference
    others = (prompt.reference for prompt in (*prompts[index:], *prompts[:index]))
    other = next((reference for reference in others if reference not in (None, own)), None)
    if own is not None:
        yield own
    yield from cycle(text for text in (other, *_NON_ANSWERS) if text is not None and text != own)
