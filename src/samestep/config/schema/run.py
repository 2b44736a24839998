"""The sections for checkpoints, resuming, evaluation, logging, hooks and timeouts."""

import shlex
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from samestep.config.duration import Duration
from samestep.config.schema.fields import (
    Amount,
    Auto,
    Count,
    Interval,
    Name,
    NotBool,
    Positive,
    Section,
    StageLength,
    WallTimeOrAuto,
    as_list,
)
from samestep.config.schema.objective import MAXIMIZED
from samestep.config.schema.scoring import Scorers, Tasks
from samestep.errors import did_you_mean


class Checkpoint(Section):
    every: Interval | None = Duration.parse(500)
    at_least_every: WallTimeOrAuto | None = "auto"
    after: Annotated[list[Literal["stage", "file", "epoch"]], BeforeValidator(as_list)] = []
    keep: Count | None = 3
    keep_every: Interval | None = None
    weights_every: Interval | None = None
    background: bool = True

    @property
    def most_seconds_apart(self) -> float | None:
        """The longest wall time between checkpoints. `auto` sets none if `every` is a wall time or null."""
        if isinstance(self.at_least_every, Duration):
            return float(self.at_least_every.amount)
        by_work = self.every is not None and self.every.unit != "seconds"
        return 30 * 60 if self.at_least_every == "auto" and by_work else None


class Resume(Section):
    run: Name | None = None
    step: Annotated[int, Field(ge=0), NotBool] | None = None
    without: Annotated[list[Literal["optimizer", "data"]], BeforeValidator(as_list)] = []

    @model_validator(mode="after")
    def _check_without(self) -> Self:
        if "data" in self.without and self.run is None:
            raise ValueError(
                "without the data position a run starts at step 0, so it needs resume.run and a new output"
            )
        if self.without and self.run is None and self.step is None:
            raise ValueError("resume.without needs resume.run or resume.step")
        return self


#: As the metric of a rule in `eval.best`, the mean loss of the steps since the previous evaluation.
TRAIN_LOSS = "train_loss"
#: The fields that say how much worse a set is than the sample of `eval.train_rows`, each with its metric.
GAPS = {"gap": "loss", "accuracy_gap": "accuracy", "perplexity_gap": "perplexity"}
#: The built-in metrics for which lower is better, and those for which higher is.
MINIMIZED = (
    "loss", "loss_per_document", "perplexity", *GAPS, TRAIN_LOSS, "wer", "cer", "mae", "cut_off", "divergence",
    "lm_loss",
)  # fmt: skip
_MAXIMIZED = (*MAXIMIZED, "weighted_score")


class Best(Section):
    metric: Name = "loss"
    mode: Literal["auto", "min", "max"] = "auto"
    sets: Annotated[list[Name], BeforeValidator(as_list)] = []
    threshold: Amount = 0.0
    patience: Count | None = None

    @model_validator(mode="after")
    def _check_sets(self) -> Self:
        if self.metric == TRAIN_LOSS and self.sets:
            raise ValueError(f"{TRAIN_LOSS} is the loss of the training steps, so it takes no sets")
        return self


class Eval(Section):
    every: Interval | None = Duration.parse(500)
    at_start: bool = False
    max_rows: Count | None = None
    train_rows: Count | None = None
    micro_batch_tokens: Count | None = None
    micro_batch_rows: Count | None = None
    prompts: Annotated[list[Name], BeforeValidator(as_list)] = []
    sample_tokens: Count = 64
    temperature: Amount = 0.0
    scores: Scorers = []
    max_new_tokens: Count = 256
    tasks: Tasks = []
    best: dict[Name, Best] = {}
    export_best: Name | None = None

    @model_validator(mode="after")
    def _check_modes(self) -> Self:
        known = [*MINIMIZED, *_MAXIMIZED, *(scorer.field for scorer in self.scores)]
        for name, rule in self.best.items():
            if rule.mode == "auto" and rule.metric not in known and rule.metric.partition("/")[0] not in known:
                hint = did_you_mean(rule.metric.removeprefix("eval_"), known)
                raise ValueError(
                    f"best.{name}: {rule.metric} is neither built in nor in eval.scores, and a metric of your own "
                    f"needs a mode, min or max{hint}"
                )
        return self

    @model_validator(mode="after")
    def _check_export_best(self) -> Self:
        if (name := self.export_best) is not None and name not in self.best:
            raise ValueError(
                f"export_best = {name} is not the name of a rule in eval.best{did_you_mean(name, self.best)}"
            )
        return self


Steps = Annotated[list[Count], BeforeValidator(lambda value: [value] if isinstance(value, int) else value)]


class Log(Section):
    every: Interval | None = Duration.parse(10)
    to: Annotated[list[Literal["tensorboard", "wandb", "mlflow"]], BeforeValidator(as_list)] = ["tensorboard"]
    project: Name = "samestep"
    name: Name | None = None
    note: Name | None = None
    model_summary: bool = False
    peak_tflops: Positive | None = None
    histograms_every: StageLength | None = None
    profile_steps: Steps = []
    memory_steps: Steps = []

    @model_validator(mode="after")
    def _check_histograms(self) -> Self:
        if self.histograms_every is not None and not {"tensorboard", "wandb"} & {*self.to}:
            raise ValueError("histograms_every needs tensorboard or wandb in log.to")
        return self


def _split_command(command: object) -> object:
    return shlex.split(command) if isinstance(command, str) else command


Command = Annotated[list[str], Field(min_length=1), BeforeValidator(_split_command)]


class Hooks(Section):
    checkpoint: Command | None = None
    epoch: Command | None = None
    end: Command | None = None
    timeout_s: Positive | None = 3600.0


# The first is long because ranks wait while one of them prepares data, downloads a model or exports.
START_SECONDS, STEP_SECONDS = 7200, 600
#: A job's automatic time limits are at least this many times a scorer's.
SCORER_FACTOR = 3


class Timeout(Section):
    start_s: Positive | Auto = "auto"
    step_s: Positive | Auto = "auto"
    scorer_s: Positive | Auto = "auto"
    tool_s: Positive = 30.0

    def scorer_seconds(self, *, in_step: bool) -> float:
        """The limit for a scorer. By default it leaves time to find the record and to save before the job's limit."""
        if self.scorer_s != "auto":
            return self.scorer_s
        limits = [START_SECONDS if self.start_s == "auto" else self.start_s]
        if in_step:
            limits.append(STEP_SECONDS if self.step_s == "auto" else self.step_s)
        return min(limits) / SCORER_FACTOR

    @model_validator(mode="after")
    def _scorers_end_first(self) -> Self:
        for key in ("start_s", "step_s"):
            if "auto" not in (self.scorer_s, limit := getattr(self, key)) and 2 * float(self.scorer_s) > limit:
                raise ValueError(f"scorer_s should be half of {key} at most, or the job ends without a checkpoint")
        return self
