"""The labels that people's files have, and the outputs and tensors that they become."""

import itertools
import random
from collections import namedtuple

import pytest

from samestep.data.labels import MULTI_LABEL, REGRESSION, SINGLE_LABEL
from samestep.errors import InputError

from building import modality_of, split


def datasets_of(train, objective=None, **data):
    config = {"model": {"tokenizer": "bytes"}, "objective": {"kind": "classify", **(objective or {})}}
    return modality_of(config | {"data": {"train": train, "shuffle": False, **data}})


def read(modality, rows=None):
    """The problem type, the outputs' names, and the labels of the rows in file order."""
    documents = rows or list(modality.datasets.train.sources[0].rows.examples())
    labels = modality.labels
    return (
        labels.problem_type,
        list(labels.names),
        labels.tensor([*map(modality.datasets.label_of, documents)]).tolist(),
    )


def records(labels):
    return [{"text": f"text {index}", "label": label} for index, label in enumerate(labels)]


@pytest.mark.parametrize(
    ("labels", "objective", "expected"),
    [
        (["b", " a", "b"], {}, (SINGLE_LABEL, ["a", "b"], [1, 0, 1])),
        ([10, 2, -1], {}, (SINGLE_LABEL, ["-1", "2", "10"], [2, 1, 0])),
        (["10", "2", 2], {}, (SINGLE_LABEL, ["2", "10"], [1, 0, 0])),
        ([True, False], {}, (SINGLE_LABEL, ["false", "true"], [1, 0])),
        ([1, 0, "no"], {"labels": ["no", "yes", "maybe"]}, (SINGLE_LABEL, ["no", "yes", "maybe"], [1, 0, 0])),
        ([True, False], {"labels": [True, False]}, (SINGLE_LABEL, ["true", "false"], [0, 1])),
        ([1, 0], {"labels": ["false", "true"]}, (SINGLE_LABEL, ["false", "true"], [1, 0])),
        ([1.0, 0.0], {"problem_type": SINGLE_LABEL}, (SINGLE_LABEL, ["0", "1"], [1, 0])),
        ([1.0, 2], {}, (REGRESSION, ["score"], [[1], [2]])),
        (["0.5", "-1e1"], {}, (REGRESSION, ["score"], [[0.5], [-10]])),
        ([5, 1], {"problem_type": REGRESSION}, (REGRESSION, ["score"], [[5], [1]])),
        ([[0.5, 1], [2, 3]], {}, (REGRESSION, ["0", "1"], [[0.5, 1], [2, 3]])),
        ([["b", "a"], [], "b"], {}, (MULTI_LABEL, ["a", "b"], [[1, 1], [0, 0], [0, 1]])),
        (["['b', 'a']", '["a"]'], {}, (MULTI_LABEL, ["a", "b"], [[1, 1], [1, 0]])),
        ([[0, 1], [7]], {}, (MULTI_LABEL, ["0", "1", "7"], [[1, 1, 0], [0, 0, 1]])),
        ([[0.0, 1.0, 0.0], [1.0, 1.0, 0.0]], {}, (MULTI_LABEL, ["0", "1", "2"], [[0, 1, 0], [1, 1, 0]])),
        ([[0, 1], [1, 1]], {"labels": ["x", "y"]}, (MULTI_LABEL, ["x", "y"], [[0, 1], [1, 1]])),
    ],
    ids=str,
)
def test_the_labels_decide_the_problem_type_and_the_outputs(write, labels, objective, expected):
    assert read(datasets_of(write("data.jsonl", records(labels)), objective)) == expected


def test_amounts_that_became_classes_get_a_warning(write, caplog):
    read(datasets_of(write("data.jsonl", records(range(100, 130)))))
    assert "30 records have 30 different labels" in caplog.text


@pytest.mark.parametrize(
    ("train", "held", "objective", "expected", "said"),
    [
        ("ba", [0, 1], {}, [-2, -1], "list those in their order in objective.labels"),
        ("ba", [0, 1], {"labels": [*"ba"]}, [0, 1], "a position among them, counted from 0"),
        ("ba", [1, 2], {"labels": [*"ba"]}, [1, -1], "Whole numbers count the labels from 0"),
        (["1", "2"], ["2.0", "1.00"], {}, [1, 0], "2 outputs (1, 2)\n"),
        (["1.0", "2.0"], ["2", 1], {"problem_type": SINGLE_LABEL}, [1, 0], "2 outputs (1.0, 2.0)\n"),
    ],
    ids=str,
)
def test_held_out_numbers_are_positions_only_in_a_given_order(write, caplog, train, held, objective, expected, said):
    caplog.set_level("INFO", "samestep")
    modality = datasets_of(write("a.jsonl", records(train)), objective, eval=write("b.jsonl", records(held)))
    ((rows,),) = modality.datasets.eval.values()
    assert read(modality, list(rows.examples()))[2] == expected and said in caplog.text


@pytest.mark.parametrize(
    ("labels", "objective", "warning"),
    [
        (["a,b", "a"], {"problem_type": MULTI_LABEL}, 'is one class. For several, write a list, like ["a", "b"]'),
        (["Yes", "no", "yes"], {}, "Yes, yes differ only in case"),
        ([0, 1, -1], {}, "-1 is a class of its own"),
        (["0.0", "1.0"], {}, f"For two classes, set objective.problem_type={SINGLE_LABEL}"),
        (["a,b", "a"], {}, None),
        ([-2, -1, 0], {}, None),
        ([0.0, 1.0], {"problem_type": REGRESSION}, None),
    ],
    ids=str,
)
def test_labels_that_look_like_mistakes_get_a_warning(write, caplog, labels, objective, warning):
    caplog.set_level("WARNING", "samestep")
    read(datasets_of(write("data.jsonl", records(labels)), objective))
    assert warning in caplog.text if warning else "Labels:" not in caplog.text


def test_a_pair_of_texts_with_nothing_between_gets_a_warning(write, caplog):
    read(datasets_of(write("data.jsonl", [record | {"text_pair": "more"} for record in records("ab")])))
    assert caplog.text.count("in 2 records, the tokenizer puts nothing between text and text_pair") == 1


def test_a_csv_column_is_named_in_the_columns_and_the_choice_is_announced(write, caplog):
    caplog.set_level("INFO", "samestep")
    file = write("data.csv", 'Exported today\n\ntext,category\r\n"a, b",3\r\nc,12\r\n')
    assert read(datasets_of(file, columns={"label": "category"})) == (SINGLE_LABEL, ["3", "12"], [0, 1])
    assert f"Labels: {SINGLE_LABEL}, since the labels are whole numbers" in caplog.text
    with pytest.raises(InputError, match="needs a text or messages with a label, and the columns are text, category"):
        read(datasets_of(file))


@pytest.mark.parametrize("is_list", [False, True])
def test_a_class_label_column_gives_its_names_in_its_order(tmp_path, is_list):
    datasets = pytest.importorskip("datasets")
    feature = datasets.ClassLabel(names=["pos", "neg", "unused"])
    features = datasets.Features(
        text=datasets.Value("string"), label=datasets.Sequence(feature) if is_list else feature
    )
    table = datasets.Dataset.from_list(records([[1], [0, 1]] if is_list else [1, 0]), features)
    table.save_to_disk(tmp_path / "table") if is_list else table.to_parquet(tmp_path / "table.parquet")
    _, names, labels = read(datasets_of(str(tmp_path / ("table" if is_list else "table.parquet"))))
    assert (names, labels) == (feature.names, [[0, 1, 0], [1, 1, 0]] if is_list else [1, 0])


def test_a_mixture_has_the_labels_of_all_sources_and_none_that_is_only_held_out(write, caplog):
    files = [write("one.jsonl", records("cb")), write("two.jsonl", records("bad"))]
    assert read(datasets_of(files))[1] == read(datasets_of(files[::-1]))[1] == [*"abcd"]
    modality = datasets_of(write("rare.jsonl", records("abcdefghij")), eval=0.2)
    assert len(read(modality)[1]) == 8
    ((held,),) = modality.datasets.eval.values()
    assert sorted(read(modality, list(held.examples()))[2]) == [-2, -1]
    assert all(f"{name!r} (1)" in caplog.text for name in set("abcdefghij") - set(modality.labels.names))


def test_a_stream_takes_its_labels_from_its_first_block_unless_they_are_listed(write):
    def steps(objective):
        modality = datasets_of(write("data.jsonl", records("ababababc")), objective, stream=True, stream_block=4)
        rows = modality.datasets.train.sources[0].take(0, 9, 0)
        return read(modality, [document for (document,) in rows])[2]

    with pytest.raises(InputError, match=r"line 9: the label 'c' is not among a, b; list all in objective\.labels"):
        steps({})
    assert steps({"labels": [*"cba"]}) == [2, 1] * 4 + [0]


@pytest.mark.parametrize(
    ("labels", "objective", "message"),
    [
        (["a", None], {}, "line 2: its label is missing"),
        ([1.5, float("nan")], {}, "line 2: its label is nan"),
        (["a", {"b": 1}], {}, "line 2: a label should be a name, a number or a list of them"),
        (["0.5", "n/a", "2"], {}, "line 2: its label is 'n/a', and this regression needs a number"),
        (["a", "a"], {}, "a classifier needs at least two"),
        ([1, "high"], {"problem_type": REGRESSION}, "line 2: its label is 'high', and this regression needs a number"),
        (["a", ["a", "b"]], {"problem_type": SINGLE_LABEL}, "line 2: .* a record has exactly one"),
        (["a", "c"], {"labels": ["a", "b"]}, "line 2: the label 'c' is not among a, b"),
        ([1, 2], {"labels": ["a", "b"]}, "line 2: the label '2' is not among a, b; .* counted from 0"),
        ([0, 1], {"labels": [False, True]}, "objective.labels has false, true, .* put the names in quotes"),
    ],
    ids=str,
)
def test_a_bad_label_is_named_with_its_record(write, labels, objective, message):
    with pytest.raises(InputError, match=message):
        read(datasets_of(write("data.jsonl", records(labels)), objective))


@pytest.mark.parametrize("seed", range(20))
def test_padded_micro_batches_have_the_least_padding_that_is_worth_their_number(seed):
    draw, document = random.Random(seed), namedtuple("Document", "length number")
    documents = [document(draw.randint(1, 60), number) for number in range(draw.randint(0, 9))]
    overhead, options = draw.choice([0, 8, 64]), {"keep_rows_together": True, "equal_counts": False}

    def cost(batches):
        return sum(overhead + len(batch) * max(each.length for each in batch) for batch in batches)

    (batches,) = split([[each] for each in documents], 1, 1000, "padded", overhead_tokens=overhead, **options)
    ordered = sorted(documents)
    assert sorted(itertools.chain(*batches)) == ordered
    cuts = (cut for count in range(9) for cut in itertools.combinations(range(1, len(ordered)), count))
    splits = ([ordered[start:end] for start, end in itertools.pairwise([0, *cut, len(ordered)]) if end] for cut in cuts)
    assert cost(batches) == min(map(cost, splits))
    (small,) = split([[each] for each in documents], 1, 60, "padded", overhead_tokens=overhead, **options)
    assert all(cost([batch]) - overhead <= 60 for batch in small) and sorted(itertools.chain(*small)) == ordered
