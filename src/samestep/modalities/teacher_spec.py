"""The teacher of an objective with `Needs.divergence`, before it is placed."""

import hashlib
import logging
from functools import cached_property
from typing import Any, Self

import torch

from samestep.config import Config
from samestep.config.schema.model import Lora, Model
from samestep.errors import InputError
from samestep.modalities.model_source import source_of, weights_hashes
from samestep.modalities.model_spec import ModelSpec
from samestep.models.architecture import encoder_decoder_of, read_json
from samestep.models.classifier import ADAPTER_CONFIG_FILE, describes_classifier
from samestep.models.hub import refuse_run_folder
from samestep.models.quantize import choose_packings
from samestep.models.stored_adapter import StoredAdapter
from samestep.types import Needs

log = logging.getLogger(__name__)


class TeacherSpec(ModelSpec):
    """Its `config` has the teacher as `model`."""

    _quantizing_keys = "objective.teacher_quantize=nf4"

    def __init__(self, model: Model, seed: int = 0) -> None:
        super().__init__(Config(seed=seed).model_copy(update={"model": model}), Needs(), has_chats=lambda: False)
        self.name = str(model.name)

    @classmethod
    def of(cls, run: Config) -> Self:
        model = Model(name=run.objective.teacher, trust_remote_code=run.model.trust_remote_code)
        refuse_run_folder(run.objective.teacher, "the teacher")
        source = source_of(run.objective.teacher)
        if encoder_decoder_of(source.base):
            raise InputError(f"objective.teacher has to be a causal language model, and {model.name} has an encoder")
        fields = (
            read_json(source.adapter, ADAPTER_CONFIG_FILE) if source.adapter else read_json(source.base, "config.json")
        )
        if describes_classifier(fields or {}):
            raise InputError(f"objective.teacher has to be a causal language model, and {model.name} has a score head")
        lora = StoredAdapter(source.adapter).settings if source.adapter else None
        # Validating these keys would refuse `quantize` without `lora`.
        return cls(
            model.model_copy(update={"lora": lora, "quantize": run.objective.teacher_quantize}).with_source(source)
        )

    def build(self, dtype: torch.dtype, *, training: bool = False, open_files: bool = True) -> Any:
        """The frozen model on the meta device. `open_files` reads which weights were published in 4 bits."""
        model, spec = super().build(dtype, training=False), self.config.model
        # `choose_packings` takes the presence of adapters as the sign that the base is frozen.
        frozen = spec.model_copy(update={"lora": Lora()})
        self.packings = choose_packings(model, frozen, self.architecture if open_files else None)
        return model

    def fingerprints(self) -> dict[str, str]:
        return {"objective.teacher (its config.json and weights)": self._fingerprint}

    def check_tokenizer(self, student: ModelSpec) -> None:
        """Refuse a teacher for which any id means another token. The embeddings may have any number of spare rows."""
        ours, theirs = student.tokenizer, self.tokenizer
        if ours is None or theirs is None:
            which = "student" if ours is None else "teacher"
            log.warning(f"The {which} has no tokenizer, so it is not checked that both models use the same token ids")
            return
        by_student, by_teacher = ({n: token for token, n in each.get_vocab().items()} for each in (ours, theirs))
        if differing := {token_id for token_id, _ in by_student.items() ^ by_teacher.items()}:
            first = min(differing)
            meanings = [repr(tokens[first]) if first in tokens else "no token" for tokens in (by_student, by_teacher)]
            advice = "Choose a teacher with the student's tokenizer"
            if differing <= {*ours.added_tokens_decoder, *theirs.added_tokens_decoder}:
                advice = f"Only added tokens differ, so you can set model.tokenizer={self.name}"
            raise InputError(
                f"objective.teacher = {self.name} has another tokenizer than the student: {len(differing):,} ids "
                f"differ, such as {first}, which is {meanings[0]} for the student and {meanings[1]} for the teacher. "
                + advice
            )
        if ours.chat_template and theirs.chat_template and ours.chat_template != theirs.chat_template:
            log.warning(
                "The teacher reads chats in the student's template, which is not its own; "
                f"model.tokenizer={self.name} gives both the teacher's"
            )

    @cached_property
    def _fingerprint(self) -> str:
        files = weights_hashes(self.config.model.source.base)
        parts = [*super().fingerprints().values(), *files, self.added_weights_id()]
        adapter = self.config.model.lora
        return hashlib.sha256(repr([*parts, adapter and adapter.alpha]).encode()).hexdigest()[:16]
