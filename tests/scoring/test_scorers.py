import asyncio
import random
import re

import numpy as np
import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from samestep.config import load_config
from samestep.data.prompts import Prompt
from samestep.distributed import World
from samestep.errors import InputError, RunError
from samestep.scoring import builtin
from samestep.scoring.function import Answer, FunctionScorer
from samestep.scoring.scorers import Scorers
from samestep.types import GenerationRequest

import jobs
from answering import chat, chat_model

CPU = World(torch.device("cpu"))


def answer(number, content="Q", text="A"):
    return Answer(Prompt(GenerationRequest([1]), content, "R", {"id": number}, f"set.jsonl, line {number}"), text, [7])


ANSWERS = [answer(number) for number in range(1, 12)]


def specs_of(*scores):
    return load_config({"eval": {"scores": list(scores)}}, has_eval=True).eval.scores


@pytest.mark.parametrize(
    ("name", "text", "reference", "expected"),
    [
        ("exact_match", " Paris\n", "Paris", True),
        ("exact_match", "paris", "Paris", False),
        ("exact_match", "<think>Lyon?</think>\nParis", "<think>Easy.</think>Paris", True),
        ("exact_match", "Paris", None, None),
        ("contains", "It is Paris.", "Paris", True),
        ("contains", "<think>Paris?</think>Lyon", "Paris", False),
        ("number", "3 + 4 gives $1,200.50.", "Some steps with 7.\n#### 1200.5", True),
        ("number", "It is -5", "5", False),
        ("number", "10-5", "5", True),
        ("number", "1, 2,3", "3", True),
        ("number", "about .5", "0.50", True),
        ("number", "no idea", "5", False),
        ("number", "5", "five", None),
        ("valid_json", '{"a": [1]}\n', None, True),
        ("valid_json", '{"a": NaN}', None, False),
        ("valid_json", "[" * 100_000, None, False),
    ],
    ids=lambda value: str(value)[:20],
)
def test_built_in_scorers(name, text, reference, expected):
    assert builtin.score(name, text, reference) is expected


def test_number_reads_any_amount_that_python_writes():
    draw = random.Random(0)
    for cents in (draw.randint(-(10 ** draw.randint(1, 11)), 10**6) for _ in range(300)):
        assert builtin.score("number", f"Of 12 apples, that makes {cents / 100:,.2f}.", str(cents / 100))
        assert not builtin.score("number", f"{(cents + 1) / 100:,.2f}", str(cents / 100))


def test_math_compares_values_and_not_their_spelling():
    pytest.importorskip("math_verify")
    assert builtin.score("math", r"So it is $\boxed{0.5}$.", r"\frac{1}{2}")
    assert builtin.score("math", "She makes 18 dollars.", "She sells 9 eggs, and 9 * 2 = 18.\n#### 18")
    assert builtin.score("math", "1 + x", "x+1")
    assert builtin.score("math", "1", "x+1") is False


def test_a_function_gets_the_arguments_of_trl_and_cannot_change_the_records():
    seen = {}

    def spy(**arguments):
        seen.update(arguments)
        arguments["prompts"][1].append("changed")
        return np.array([0.5, 1])

    answers = [answer(1), answer(2, chat("Hi"), "Ho")]
    assert FunctionScorer("spy", spy)(answers) == [0.5, 1.0]
    assert answers[1].prompt.content == chat("Hi")
    assert seen == {
        "prompts": ["Q", [*chat("Hi"), "changed"]],
        "completions": ["A", [{"role": "assistant", "content": "Ho"}]],
        "completion_ids": [[7], [7]],
        "reference": ["R", "R"],
        "id": [1, 2],
    }
    assert FunctionScorer("few", lambda id: [torch.tensor(1.0), None])(answers) == [1.0, None]
    with pytest.raises(InputError, match="needs the argument solution"):
        FunctionScorer("f", lambda completions, solution, **rest: []).check([answers[0].prompt])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda id, **rest: [1 / (number - 7) for number in id], r"raised ZeroDivisionError.*test_scorers.*line 7, "),
        (lambda id, **rest: [float("nan") if number == 4 else 0 for number in id], "returned nan for .*line 4, "),
        (lambda id, **rest: ["1" if number == 9 else 0 for number in id], "returned '1' for .*line 9, "),
        (lambda id, **rest: [10**400] * len(id), "returned 1000.*line 1, "),
        (lambda id, **rest: id[1:], "returned a list of 10 for the 11 records"),
        (lambda id, **rest: 0.5, "returned 0.5 for the 11 records"),
        (lambda id, **rest: [1 / (len(id) - 11)], "raised ZeroDivisionError.*for the 11 records"),
    ],
)
def test_a_broken_scorer_is_named_with_the_record(function, message):
    with pytest.raises(RunError, match=f"the scorer mine {message}"):
        FunctionScorer("mine", function)(ANSWERS)


def test_async_functions_run_side_by_side_also_inside_a_running_loop(write):
    source = """
import asyncio
met = asyncio.Barrier(2)
async def first(id, **columns):
    await asyncio.wait_for(met.wait(), 60)
    return [None if number == 1 else number for number in id]
async def second(id, **columns):
    await asyncio.wait_for(met.wait(), 60)
    return [2] * len(id)
"""
    file = write("rewards.py", source)
    scorers = Scorers(specs_of(f"{file}:first", {"scorer": f"{file}:second", "weight": 0.25}))

    async def as_in_a_notebook():
        return scorers.score(ANSWERS[:2], CPU)

    for _ in range(2):
        assert (scores := asyncio.run(as_in_a_notebook())) == {"first": [None, 2], "second": [2, 2]}
    assert scorers.weighted(scores) == [0.5, 2.5]


def test_the_forms_of_a_scorer_in_a_config(write, tmp_path):
    scores = (
        "[number, r.py:f, 'a.b:g', {model: ./rm}, {scorer: {model: org/judge}, weight: 2}, {scorer: r.py:f, name: h}]"
    )
    specs = load_config(write("sub/c.yaml", f"eval: {{scores: {scores}}}"), has_eval=True).eval.scores
    assert [spec.field for spec in specs] == ["number", "f", "g", "rm", "judge", "h"]
    assert [spec.scorer or spec.model for spec in specs[1:5]] == [
        f"{tmp_path}/sub/r.py:f", "a.b:g", f"{tmp_path}/sub/rm", "org/judge",
    ]  # fmt: skip
    refused = {"did you mean exact_match": ["exact_mach"], "two scorers": ["a:f", "b:f"], "either": [{"weight": 1}]}
    refused |= {"cannot import nowhere": ["nowhere:f"], "did you mean dumps": ["json:dumbs"]}
    for message, scores in refused.items():
        with pytest.raises(InputError, match=re.escape(message)):
            Scorers(specs_of(*scores))


def rewards_of(folder, answers):
    scorers, world = Scorers(specs_of({"model": folder})), World.join("cpu")
    scorers.load_models(world)
    return scorers.score(answers, world)["judge"]


@pytest.mark.parametrize(("padding", "ranks"), [(None, 1), (0, 2)])
def test_a_reward_model_scores_each_answer_as_it_would_alone(tmp_path, padding, ranks):
    base, folder = chat_model(tmp_path), tmp_path / "judge"
    model = AutoModelForSequenceClassification.from_pretrained(base, num_labels=1, pad_token_id=padding)
    model.save_pretrained(folder)
    (tokenizer := AutoTokenizer.from_pretrained(base)).save_pretrained(folder)
    answers = [answer(1, "One", " two\0"), answer(2, chat("A longer question?"), "Yes."), answer(3, "x", "")]
    texts = tokenizer("One two\0"), tokenizer.apply_chat_template(chat("A longer question?", "Yes.")), tokenizer("x")
    expected = [model(torch.tensor([text["input_ids"]])).logits.item() for text in texts]
    for values in jobs.on_ranks(ranks, rewards_of, str(folder), answers):
        assert values == pytest.approx(expected, abs=1e-5)
    with pytest.raises(InputError, match="is no reward model"):
        rewards_of(base, answers)
