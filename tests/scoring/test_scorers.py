import asyncio
import builtins
import contextlib
import importlib
import random
import re
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from samestep.config import load_config
from samestep.config.schema import Timeout
from samestep.data.prompts import Prompt
from samestep.distributed import World
from samestep.errors import Hang, InputError, RunError
from samestep.scoring import builtin
from samestep.scoring.function import Answer, import_function
from samestep.scoring.scorers import Position, Scorers
from samestep.types import GenerationRequest

import jobs
from answering import chat, chat_model

CPU = World(torch.device("cpu"))


def answer(number, content="Q", text="A"):
    return Answer(Prompt(GenerationRequest([1]), content, "R", {"id": number}, f"set.jsonl, line {number}"), text, [7])


ANSWERS = [answer(number) for number in range(1, 12)]


def specs_of(*scores):
    return load_config({"eval": {"scores": list(scores)}}, has_eval=True).eval.scores


def test_a_functions_file_is_imported_again_once_it_is_edited(tmp_path):
    path = tmp_path / "edited.py"
    for value in (1, 2):
        path.write_text(f"def reward(): return {value}")
        function = import_function(f"{path}:reward")
        assert function() == value and import_function(f"{path}:reward") is function


@pytest.fixture
def scorers_of(monkeypatch):
    def scorers(seconds=60, **functions):
        for name, function in functions.items():
            monkeypatch.setattr(sys.modules[__name__], name, function, raising=False)
        return Scorers(specs_of(*(f"{__name__}:{name}" for name in functions)), Timeout(scorer_s=seconds))

    return scorers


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


def test_math_gives_0_to_an_answer_that_it_cannot_finish(monkeypatch, caplog):
    pytest.importorskip("math_verify")
    scorers, prompt = Scorers(specs_of("math")), Prompt(GenerationRequest([1]), "Q", "7", {}, "line 1")
    assert scorers.score([Answer(prompt, "It is 7.", [])], CPU) == {"math": [1]}
    monkeypatch.setattr(builtin, "MATH_SECONDS", 0.5)
    assert scorers.score([Answer(prompt, r"$9^{9^{9^{9}}}$", [])], CPU) == {"math": [0]}
    assert "gives 0 to line 1" in caplog.text


def test_math_turns_no_text_of_an_answer_into_code(monkeypatch):
    pytest.importorskip("math_verify")
    sources = []
    for name in ("compile", "eval", "exec"):
        original = getattr(builtins, name)
        spy = partial(lambda run, code, *rest, **named: sources.append(code) or run(code, *rest, **named), original)
        for module in ("sympy.utilities.lambdify", "sympy.parsing.sympy_parser"):
            monkeypatch.setattr(importlib.import_module(module), name, spy, raising=False)
    series = [rf"$\sum_{{n=0}}^{{\infty}} {term}$" for term in (r"\text{mark.a}^n", r"\frac{\text{mark.a}^n}{n^n+1}")]
    for text in ["mark()", "1 + mark(2)", r"$\text{mark.a}(2)$", r"$\{\mathrm{mark(1)}, 1\}$", *series]:
        assert builtin.score("math", text, "0.5") is False
    assert builtin.score("math", "That is 2 / 4", "0.5") and sources  # Digits and operators do reach SymPy's parser.
    assert not [source for source in sources if "mark" in str(source)]
    assert builtin.score("math", r"$\sum_{n=1}^{3} n x_1$", "6 x_1")


def test_a_function_gets_the_arguments_of_trl_and_cannot_change_the_records(scorers_of):
    seen = {}

    def spy(log_metric, **arguments):
        seen.update(arguments)
        arguments["prompts"][1].append("changed")
        log_metric("share", 1), log_metric("share", 2), arguments["log_extra"]("parsed", ["a", {1}, 3])
        return np.array([0.5, 1, 2])

    answers = [answer(1), second := answer(2, chat("Hi"), "Ho"), second._replace(messages=chat("a", "b"))]
    scores = scorers_of(spy=spy).score(answers, CPU, Position(step=3, total_steps=9))
    assert (scores, scores.metrics, scores.columns) == (
        {"spy": [0.5, 1, 2]},
        {"scorer/share": 1.5},
        {"parsed": ["a", "{1}", "3"]},
    )
    assert answers[1].prompt.content == chat("Hi")
    state, _ = seen.pop("trainer_state"), seen.pop("log_extra")
    assert (state.global_step, state.max_steps) == (3, 9)
    assert seen == {
        "prompts": ["Q", [*chat("Hi"), "changed"], chat("Hi")],
        "completions": ["A", [{"role": "assistant", "content": "Ho"}], chat("a", "b")],
        "completion_ids": [[7]] * 3,
        "reference": ["R"] * 3,
        "id": [1, 2, 2],
    }
    assert scorers_of(few=lambda id: [torch.tensor(1.0), None]).score(answers[:2], CPU) == {"few": [1.0, None]}
    with pytest.raises(InputError, match="needs the argument solution"):
        scorers_of(f=lambda completions, solution, **rest: []).check([answers[0].prompt])


def test_the_rewards_that_come_with_trl_give_their_own_values(scorers_of):
    rewards = pytest.importorskip("trl.rewards")
    texts, ids = ["<think>a</think>b", "b"], [[1, 1, 1, 1, 1], [1, 2]]
    answers = [answer(1, chat("Q"), text)._replace(tokens=tokens) for text, tokens in zip(texts, ids, strict=True)]
    functions = {"form": rewards.think_format_reward, "repeats": rewards.get_repetition_penalty_reward(2)}
    functions["length"] = rewards.get_soft_overlong_punishment(6, 2)
    expected = {"form": [1, 0], "repeats": [-0.75, 0], "length": [-0.5, 0]}
    assert scorers_of(**functions).score(answers, CPU) == expected


def test_a_function_may_set_an_alarm_and_its_random_numbers_depend_on_the_step_alone(scorers_of):
    def noisy(id, **rest):
        signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))  # as math-verify does
        return [random.random() + np.random.rand() + torch.rand(()).item() for _ in id]

    scorers, before = scorers_of(noisy=noisy), random.getstate()
    first = scorers.score(ANSWERS, CPU, Position(step=1))
    assert random.getstate() == before
    random.random(), np.random.rand(), torch.rand(())
    assert scorers.score(ANSWERS, CPU, Position(step=1)) == first != scorers.score(ANSWERS, CPU, Position(step=2))


async def leaves(id, **rest):
    return [sys.exit("bye") if number == 3 else 0 for number in id]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda id, **rest: [1 / (number - 7) for number in id], r"raised ZeroDivisionError.*test_scorers.*line 7, "),
        (lambda id, **rest: [float("nan") if number == 4 else 0 for number in id], "returned nan for .*line 4, "),
        (lambda id, **rest: ["1" if number == 9 else 0 for number in id], "returned '1' for .*line 9, "),
        (lambda id, **rest: [10**400] * len(id), "returned 1000.*line 1, "),
        (lambda id, **rest: [0 for number in id if number != 5], "returned a list of 10 for the 11 records.*line 5, "),
        (lambda id, **rest: 0.5, "returned 0.5 for the 11 records"),
        (lambda id, **rest: [1 / (len(id) - 11)], "raised ZeroDivisionError.*for the 11 records"),
        (leaves, "raised SystemExit: bye.*line 3, "),
    ],
)
def test_a_broken_scorer_is_named_with_the_record(scorers_of, function, message):
    with pytest.raises(RunError, match=f"the scorer mine {message}"):
        scorers_of(mine=function).score(ANSWERS, CPU)


def test_a_function_that_needs_whole_groups_is_named_with_the_right_record(scorers_of):
    def ranks(id, **rest):
        return [int("x" if group[0] == 4 else 1) for group in np.reshape(id, (-1, 3)) for _ in group]

    with pytest.raises(RunError, match=r"raised ValueError: invalid literal.*set.jsonl, line 4"):
        scorers_of(ranks=ranks).score([member for member in ANSWERS[:5] for _ in range(3)], CPU)


def sleeps(id, **rest):
    return [time.sleep(30 * (number == 3)) for number in id]


def swallows(id, **rest):
    with contextlib.suppress(BaseException):
        time.sleep(30 * (3 in id))
    return id


def backtracks(id, **rest):
    return [bool(re.match("(a+)+b", "a" * 28 * (number == 3))) for number in id]  # which holds the GIL


async def awaits(id, **rest):
    return [await asyncio.sleep(30 * (number == 3)) for number in id]


async def blocks(id, **rest):
    return [time.sleep(30 * (number == 3)) for number in id]


@pytest.mark.parametrize("function", [sleeps, swallows, backtracks, awaits, blocks])
def test_a_scorer_that_hangs_is_named_with_the_record(scorers_of, function):
    async def innocent(id, **rest):
        await asyncio.sleep(0.01)
        return id

    scorers = scorers_of(seconds=0.6, innocent=innocent, mine=function)
    with pytest.raises(Hang, match=r"mine did not return in 0.6 s .*test_scorers.py, line.*set.jsonl, line 3, "):
        scorers.score(ANSWERS[1:3], CPU)
    assert scorers.score(ANSWERS[:1], CPU)["innocent"] == [1]


def test_the_limit_holds_outside_the_main_thread(scorers_of):
    released = threading.Event()
    with ThreadPoolExecutor(1) as pool, pytest.raises(Hang, match="line 1, "):
        pool.submit(scorers_of(seconds=0.1, mine=lambda id: released.wait()).score, ANSWERS[:1], CPU).result()
    released.set()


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
    values = scorers.score(answers, world)["judge"]
    assert values == scorers.score(answers, World(world.device))["judge"]  # bit for bit, as on one rank
    return values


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
