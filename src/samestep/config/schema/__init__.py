"""Every config key, with its type and default. config/meanings.yaml says what each one does."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from samestep.config.schema.bitwise import fixed_layout, obstacles
from samestep.config.schema.data import READING, Data, Source
from samestep.config.schema.fields import Name, NotBool, Section, as_list
from samestep.config.schema.layout import Layout
from samestep.config.schema.model import Model
from samestep.config.schema.objective import Objective
from samestep.config.schema.run import Best, Checkpoint, Eval, Hooks, Log, Resume, Timeout
from samestep.config.schema.sampling import Sampling
from samestep.config.schema.training import Optimizer, Schedule, Train

__all__ = ["READING", "Best", "Config", "Source"]  # the section classes that Config uses are imported from here too


class Config(Section):
    """A run's config. `layout`, `checkpoint`, `eval`, `log` and `timeout` never change a step's result."""

    output: Name | None = None
    seed: Annotated[int, Field(ge=0), NotBool] = 0
    model: Model = Model()
    data: Data = Data()
    objective: Objective = Objective()
    sampling: Sampling = Sampling()
    train: Train = Train()
    optimizer: Optimizer = Optimizer()
    schedule: Schedule = Schedule()
    layout: Layout = Layout()
    checkpoint: Checkpoint = Checkpoint()
    eval: Eval = Eval()
    log: Log = Log()
    resume: Resume = Resume()
    timeout: Timeout = Timeout()
    hooks: Hooks = Hooks()
    plugins: Annotated[list[Name], BeforeValidator(as_list)] = []
    callbacks: dict[Name, dict[str, Any] | None] = {}

    @property
    def obstacle_to_4bit(self) -> str | None:
        """The setting, if any, under which weights cannot be held in 4 bits."""
        for axis in ("tensor", "expert"):
            if (degree := getattr(self.layout, axis)) not in (1, "auto"):
                return f"layout.{axis} = {degree}"
        if self.layout.blocks:
            return "layout.blocks"
        return "train.precision = fp8" if self.train.precision == "fp8" else None

    def with_fixed_layout(self, longest_row: int) -> Self:
        """The config with the layout's values that `train.bitwise` decides."""
        return self.model_copy(update={"layout": fixed_layout(self.layout, self.train, longest_row)})

    @model_validator(mode="after")
    def _check_quantize(self) -> Self:
        if self.model.quantize and self.obstacle_to_4bit:
            raise ValueError(f"model.quantize does not work with {self.obstacle_to_4bit}; leave out one of them")
        return self

    @model_validator(mode="after")
    def _check_bitwise(self) -> Self:
        for setting, reason in obstacles(self.layout, self.optimizer) if self.train.bitwise else ():
            raise ValueError(f"train.bitwise does not work with {setting}, since {reason}; leave out one of them")
        return self

    @model_validator(mode="after")
    def _check_checkpoint_after_file(self) -> Self:
        streams = [source.stream for stage in self.data.training_stages for source in stage.train]
        if "file" in self.checkpoint.after and self.data.shuffle and not (self.data.stream or any(streams)):
            raise ValueError(
                "checkpoint.after = file needs data.shuffle=false or a stream: shuffled files end together"
            )
        return self

    @model_validator(mode="after")
    def _check_row_fits_micro_batch(self) -> Self:
        tokens, seq_len = self.layout.micro_batch_tokens, self.data.seq_len
        if tokens != "auto" and seq_len != "auto" and tokens < seq_len:
            raise ValueError(f"layout.micro_batch_tokens = {tokens} should be at least data.seq_len = {seq_len}")
        return self
