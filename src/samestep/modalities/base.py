"""The base class of the modalities. Its defaults are those of tokenized documents from the config's files."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self

from samestep.checkpoint.store import Checkpoint
from samestep.config import Config, Length
from samestep.data.cached_dataset import CachedDataset
from samestep.data.examples import BadRecord, Chat, Text
from samestep.data.formats import to_example
from samestep.data.labels import Labels
from samestep.data.loader import Feed, collate_feedback
from samestep.data.locations import File
from samestep.data.microbatch import BatchingConfig
from samestep.data.prompt_records import record_of
from samestep.data.prompts import Asked, Prompt, TemplateUse, formats_for, hold_back, in_form, reference_in
from samestep.data.readers.base import Reading, Record
from samestep.data.rows import Rows
from samestep.data.steps import (
    EVAL_ROWS_PER_BASELINE,
    StepRows,
    evaluation_batch_rows,
    evaluation_rows,
    in_groups,
    training_steps,
)
from samestep.data.template import single_tokens
from samestep.errors import InputError
from samestep.modalities.datasets import Datasets
from samestep.modalities.model_source import weights_hashes
from samestep.modalities.prompt_format import PromptFormat
from samestep.models.architecture import position_limit
from samestep.schedule import Timeline
from samestep.types import TRAIN_SAMPLE, Batch, GenerationRequest, Generator, MediaSample, Needs, Progress, Sampling


class StepSampler(Protocol):
    """Decides which rows each step has."""

    @property
    def timeline(self) -> Timeline: ...

    def until(self, length: Length) -> Self:
        """The same steps, for a run of another length."""


class Question(NamedTuple):
    request: GenerationRequest
    is_audio: bool = False
    is_echoed: bool = False  # whether the prompt is shown before its continuation


class Modality:
    """A kind of data, and the model that takes it. It knows the objective only by its `needs`, and no layout."""

    datasets_class = Datasets
    #: Completes "This is not possible ..." in messages.
    when = "with a language model"
    #: What `samestep generate RUN` could be given, to suggest at the end of a run.
    example_prompt: str | None = None
    #: Whether the model can train on its own answers. See `Needs.samples`.
    trains_on_samples = False
    #: What `set_metrics` may return.
    set_metric_names: tuple[str, ...] = ()
    #: Keys of the generation config that were chosen for the base model's task, and do not suit this one.
    foreign_generation_keys: frozenset[str] = frozenset()

    def __init__(self, config: Config, needs: Needs) -> None:
        self.config, self.needs, self.datasets = config, needs, self.datasets_class(config, needs)
        self.model = self.datasets.model

    def prepare(self, *, training: bool) -> list[str]:
        """Prepare the data, and check all that needs no weights or other ranks. Returns the evaluation sets' names."""
        datasets = self.datasets
        _ = datasets.teacher  # its tokenizer is checked before any data is tokenized
        _ = self.model.architecture, (training or self.config.eval.train_rows) and datasets.train, datasets.eval
        _ = training and datasets.test
        return self._checked_names(list(datasets.eval))

    @property
    def labels(self) -> Labels | None:
        """A classifier's labels, if the records have any."""
        return None

    def fingerprints(self) -> dict[str, str]:
        """Hashes of the data and the model, which the config only points to. A resumed run must have the same."""
        sampler = self.datasets.train
        stages = (" ".join(sampler.sources[at].fingerprint[:16] for at in stage.members) for stage in sampler.stages)
        data = {"data.train (its tokens, after the tokenizer and template)": " | ".join(stages)}
        teacher = self.datasets.teacher
        return data | self.model.fingerprints() | (teacher.fingerprints() if teacher else {}) | self._reward_models

    def evaluation_contents(self) -> dict[str, Any]:
        """JSON values that identify the data in each evaluation set."""
        data = self.config.data
        share = [data.eval, self.config.seed] if isinstance(data.eval, float) else None

        def content(rows: Rows) -> list[Any]:
            assert isinstance(rows.dataset, CachedDataset)  # Evaluation sets are never streamed.
            return [rows.dataset.fingerprint, rows.seq_len, rows.packing, len(rows), share]

        return {name: list(map(content, parts)) for name, parts in self.datasets.eval.items()}

    def save_assets(self, folder: Path) -> None:
        """Write what an export needs beside the weights."""
        self.model.architecture.save(folder)
        if self.model.tokenizer is not None:
            self.model.tokenizer.save_pretrained(folder)

    def micro_batch_limits(self) -> tuple[int, int | None]:
        """The most tokens and rows of a micro-batch, where the planner does not decide them."""
        raise NotImplementedError

    def media_sample(self, side: int) -> MediaSample | None:
        """For a model with a tower that not every document uses. `side` is an image's width and height in pixels."""
        return None

    def sampler(self, origin: Progress) -> StepSampler:
        """`origin` is where the recipe last changed. See `Timeline`."""
        return self.datasets.train.resumed_at(origin)

    def training_feed(self, sampler: Any, start: Progress) -> Feed:
        return self._feed(lambda: training_steps(sampler, start))

    def evaluation_feeds(self, split: str, batching: BatchingConfig) -> dict[str, Feed]:
        """The sets of "eval" or "test" by name, or the sample of "train"."""
        return {name: self.feed_of(rows, batching) for name, rows in self.evaluation_sets(split).items()}

    def evaluation_sets(self, split: str) -> dict[str, Iterator[Any]]:
        """The rows of each set. The sample of a stream is from its first block."""
        settings, datasets = self.config.eval, self.datasets
        sets: dict[str, list[Rows]]
        if split == "train":
            sets, max_rows = {TRAIN_SAMPLE: [source.rows for source in datasets.train.sources]}, settings.train_rows
        else:
            sets, max_rows = (datasets.eval, settings.max_rows) if split == "eval" else (datasets.test, None)
        return {name: evaluation_rows(parts, max_rows) for name, parts in sets.items()}

    def feed_of(self, rows: Iterable[Sequence[Any]], batching: BatchingConfig) -> Feed:
        """These rows, without augmentation."""
        size = EVAL_ROWS_PER_BASELINE if self.needs.kl_baseline else evaluation_batch_rows(batching)
        return self._feed(lambda: in_groups(rows, size))

    def set_metrics(
        self, engine: Generator, split: str, name: str, batching: BatchingConfig, between: Callable[[], None]
    ) -> dict[str, float]:
        """Further metrics of an evaluation set, which are the same on every rank."""
        return {}

    def samples(self, engine: Generator, checkpoint: Checkpoint | None, between: Callable[[], None]) -> list[str]:
        """The answers to `eval.prompts`."""
        raise NotImplementedError

    def prompt_format(self, checkpoint: Checkpoint | None) -> PromptFormat:
        """How the model with the weights of `checkpoint` was given its prompts in training."""
        folder = checkpoint.model_files.absolute() if checkpoint else self.config.model.source.named
        stored = PromptFormat.load(str(folder))
        return self._configured_format if stored == PromptFormat() else stored

    def question(
        self, engine: Generator, prompt_format: PromptFormat, prompt: str, images: Sequence[str], audio: Sequence[str]
    ) -> Question:
        """The request for a user's prompt, with the paths of its images and clips."""
        if images or audio:
            raise InputError("this model has no processor for images or audio; leave out --image and --audio")
        tokenizer = self.model.tokenizer
        request = self.request(prompt_format.prompt_ids(tokenizer, prompt))
        return Question(request, is_echoed=not prompt_format.is_chat(tokenizer) and request.inputs is None)

    def request(self, prompt: Sequence[int]) -> GenerationRequest:
        """The request for an answer to a tokenized prompt. An encoder-decoder gives these ids to its encoder."""
        return GenerationRequest(prompt)

    def continued(self, request: GenerationRequest, tokens: Sequence[int]) -> GenerationRequest:
        """The request whose prompt goes on with `tokens`."""
        return replace(request, prompt=[*request.prompt, *tokens])

    def evaluation_prompts(self, split: str, name: str) -> list[Prompt]:
        """A prompt for each record that has tokens in the set's rows."""
        if self.model.tokenizer is None:
            raise InputError("eval.scores needs a tokenizer; set model.tokenizer")
        prompts, documents = [], chain.from_iterable(self.evaluation_sets(split)[name])
        if self.needs.samples:
            return list(map(self.prompt_of, documents))
        for file, record, reading in self.datasets.records_of(documents):
            try:
                prompts.append(self.prompt(file, record, reading, needs_answer=True))
            except BadRecord as error:
                raise InputError(f"eval.scores: {file.describe(record.line, error)}") from None
        return prompts

    def prompt(
        self, file: File, record: Record, reading: Reading, *, needs_answer: bool, template: TemplateUse = "chats"
    ) -> Prompt:
        """The record as a prompt, with its last answer held back. See `hold_back`. Raises `BadRecord`."""
        if isinstance(record.value, BadRecord):
            raise record.value
        asked = self._ask(file, record.value, reading, needs_answer, template)
        request, reference = asked.request, asked.reference
        if not len(request.prompt):
            raise BadRecord("its prompt is empty")
        if self._position_limit and len(request.prompt) >= self._position_limit:
            raise BadRecord(
                f"its prompt has {len(request.prompt)} tokens, and the model has {self._position_limit} positions"
            )
        if request.inputs:
            request = replace(request, inputs=partial(_naming_the_record, request.inputs, file, record.line))
        columns = record.value if isinstance(record.value, dict) else {}
        reference = reference_in(columns) if reference is None and not reading.feedback else reference
        origin = file.describe(record.line, "").removesuffix(": ")
        return Prompt(
            request, asked.content, reference, columns, origin, asked.is_audio, asked.media, asked.template_kwargs
        )

    def prompt_of(self, document: Any) -> Prompt:
        """The prompt of a row, where the rows are prompts. See `Needs.samples`."""
        file, record, reading = record_of(document)
        try:
            return self.prompt(file, record, reading, needs_answer=False)
        except BadRecord as error:
            raise file.bad(record.line, error) from None

    def with_media_of(self, prompts: Sequence[Prompt], batch: Batch, batching: BatchingConfig) -> Batch:
        """Give their images and clips to the documents of `batch`, which begin with these prompts."""
        return batch

    def completed_requests(self, engine: Generator, requests: list[GenerationRequest]) -> list[GenerationRequest]:
        """The requests of `prompt`, with what only the model can add to them, such as the language of a clip."""
        return requests

    def sampling(self, prompt_format: PromptFormat, **settings: Any) -> Sampling:
        """A `Sampling` with these `settings`, which stops where the model or `prompt_format` ends an answer."""
        tokenizer: Any = self.model.tokenizer
        stops, architecture = prompt_format.stops(tokenizer), self.model.architecture
        eos = getattr(architecture.generation or architecture.text, "eos_token_id", None)
        tokens = {tokenizer.eos_token_id, *single_tokens(tokenizer, stops), *(eos if isinstance(eos, list) else [eos])}
        return Sampling(
            stop_tokens=frozenset(tokens - {None}),
            stop_strings=tuple(stop for stop in stops if not single_tokens(tokenizer, [stop])),
            decode=partial(tokenizer.decode, skip_special_tokens=True),
            **settings,
        )

    def training_sampling(self, prompt_format: PromptFormat, **settings: Any) -> Sampling:
        """Like `sampling`, for answers that are then trained on."""
        if teacher := self.datasets.teacher:  # which could not read the student's spare token ids
            spare = range(teacher.architecture.text.vocab_size, self.model.architecture.text.vocab_size)
            settings["suppressed"] = frozenset(spare)
        return self.sampling(prompt_format, **settings)

    def _ask(self, file: File, record: Any, reading: Reading, needs_answer: bool, template: TemplateUse) -> Asked:
        example = to_example(record, reading.columns, formats_for(reading))[0]
        tokenizer: Any = self.model.tokenizer
        prompt, reference = hold_back(example, tokenizer, needs_answer)
        prompt = in_form(prompt, template, reading)
        if isinstance(prompt, Chat) and not tokenizer.chat_template:
            raise BadRecord("this is a chat, and the model has no chat template; --raw gives it the text alone")
        ids, vocabulary = self.datasets.encoder.encode_prompt(prompt), self.model.architecture.text.vocab_size
        if isinstance(prompt, Chat):
            return Asked(self.request(ids), prompt.messages, reference, template_kwargs=prompt.template_kwargs)
        if isinstance(prompt, Text):
            return Asked(self.request(ids), prompt.text, reference)
        if max(ids, default=0) >= vocabulary:
            raise BadRecord(f"token id {max(ids)} is outside the model's vocabulary of {vocabulary}")
        return Asked(self.request(ids), tokenizer.decode(ids, skip_special_tokens=True), reference)

    @cached_property
    def _reward_models(self) -> dict[str, str]:
        """Their fingerprints."""
        fingerprints = {}
        for scorer in self.config.objective.rewards if self.needs.rewards else ():
            if scorer.model:
                with suppress(InputError):  # Loading it says better what is wrong.
                    digest = hashlib.sha256("".join(weights_hashes(scorer.model)).encode()).hexdigest()
                    fingerprints[f"objective.rewards (the weights of {scorer.field})"] = digest[:16]
        return fingerprints

    @cached_property
    def _position_limit(self) -> int | None:
        return position_limit(self.model.architecture.config)

    @property
    def _configured_format(self) -> PromptFormat:
        return PromptFormat(chat_template_kwargs=self.config.data.chat_template_kwargs)

    def _feed(self, steps: Callable[[], Iterator[StepRows]]) -> Feed:
        return Feed(steps, collate_feedback) if self.needs.feedback else Feed(steps)

    def _checked_names(self, sets: list[str]) -> list[str]:
        if self.config.eval.train_rows and TRAIN_SAMPLE in sets:
            raise InputError(f"eval.train_rows makes a set called {TRAIN_SAMPLE}; give yours another name")
        return sets


def _naming_the_record(inputs: Callable[[], Any], file: File, line: int) -> Any:
    try:
        return inputs()
    except BadRecord as error:
        raise file.bad(line, error) from None
