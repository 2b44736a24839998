"""A model's processor, which turns text with images or audio into its inputs."""

import hashlib
import json
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any

import transformers
from torch import Tensor
from transformers.utils import is_torchvision_available, is_vision_available

from samestep.config.schema import Model
from samestep.console import quiet_libraries
from samestep.errors import InputError, brief, did_you_mean, first_line
from samestep.models.hub import find_file, from_pretrained
from samestep.models.special_tokens import set_special_tokens
from samestep.models.tokenizer import add_tokens, read_template, tokenizer_source

_FILES = ("processor_config.json", "preprocessor_config.json")
_COMPONENTS = ("image_processor", "feature_extractor", "audio_processor")
_WHISPER_OPTIONS = ("language", "task")
_FIXED_SETTINGS = ("chat_template", "return_tensors", "device", "n_samples", "nb_max_frames")
_NOT_PER_TOKEN = ("pixel", "image_", "input_features", "feature_", "aspect_")


@dataclass(frozen=True)
class Processor:
    inner: Any  # transformers' processor object

    @classmethod
    def load(cls, spec: Model) -> "Processor":
        """Loads the processor with the options of `model.processor`, which the export therefore keeps."""
        name, options = str(tokenizer_source(spec)), dict(spec.processor)
        if name == spec.source.adapter and not has_processor(name):
            name = spec.source.base
        if name == "bytes" or not has_processor(name):
            raise InputError(f"{name} has no processor ({' or '.join(_FILES)}); set model.tokenizer to one that has")
        processor = cls(_read(name, spec.trust_remote_code, {}))
        if options and processor.is_text_only:
            raise _torchvision_error(name)
        known = processor._options() if options else set()
        for key in (key for key in options if key not in known):
            kind = type(processor.inner).__name__
            raise InputError(f"model.processor.{key}: {kind} has no such option{did_you_mean(key, known)}")
        prefix = {key: options.pop(key) for key in _WHISPER_OPTIONS if processor.is_whisper and key in options}
        processor = cls(_read(name, spec.trust_remote_code, options)) if options else processor
        if processor.is_whisper:
            processor.set_prefix(prefix)
        processor._set_template(spec.chat_template)
        add_tokens(processor.tokenizer, spec)
        for key in spec.special_tokens if processor.is_whisper else ():
            raise InputError(f"model.{key} does not apply to Whisper, whose special tokens are fixed; leave it out")
        set_special_tokens(processor.tokenizer, spec.special_tokens)
        return processor

    @property
    def tokenizer(self) -> Any:
        return self.inner.tokenizer

    @property
    def is_whisper(self) -> bool:
        return isinstance(self.inner, transformers.WhisperProcessor)

    @property
    def extractor(self) -> Any | None:
        return getattr(self.inner, "feature_extractor", None) or getattr(self.inner, "audio_processor", None)

    @property
    def has_log_mel(self) -> bool:
        """Whether `input_features` has the shape (clips, mel bins, frames), with a fixed number of frames."""
        return isinstance(self.extractor, transformers.WhisperFeatureExtractor)

    @property
    def rate(self) -> int:
        return int(getattr(self.extractor, "sampling_rate", 16_000))

    @property
    def longest_seconds(self) -> float | None:
        """The length beyond which the feature extractor would silently truncate a clip."""
        samples = getattr(self.extractor, "n_samples", None)
        return samples / self.rate if samples else None

    @property
    def is_text_only(self) -> bool:
        return isinstance(self.inner, _TextOnly)

    def takes(self, kind: str) -> bool:
        if kind == "image" and self.is_text_only:
            raise _torchvision_error(self.inner.name)
        return (getattr(self.inner, "image_processor", None) if kind == "image" else self.extractor) is not None

    @cached_property
    def placeholders(self) -> set[int]:
        """The ids of image and audio placeholder tokens. Gemma 3's processor names only an image's first token."""
        tokens = [getattr(self.inner, f"{name}_token", None) for name in ("image", "boi", "audio")]
        tokens.append(getattr(self.tokenizer, "image_token", None))
        return {self.tokenizer.convert_tokens_to_ids(str(token)) for token in tokens if token}

    @property
    def fingerprint(self) -> str:
        settings = [part.to_json_string() for part in self._components()]
        return hashlib.sha256(repr((transformers.__version__, settings)).encode()).hexdigest()

    def __call__(self, texts: Sequence[str], images: Sequence[list[Any]], clips: Sequence[Any]) -> dict[str, Tensor]:
        """Returns right-padded inputs. `images` has a list per row, and `clips` is flat. Whisper ignores `texts`."""
        if self.is_whisper:
            features = self.inner(audio=list(clips), sampling_rate=self.rate, return_tensors="pt").input_features
            return {"input_features": features}
        media: dict[str, Any] = {"images": list(images)} if any(images) else {}
        if clips:
            media |= {"audio": list(clips), "sampling_rate": self.rate}
        text_options: dict[str, Any] = {"padding": True, "padding_side": "right"} if len(texts) > 1 else {}
        if (bos := self.tokenizer.bos_token) and texts[0].startswith(bos):  # apply_chat_template does the same
            text_options["add_special_tokens"] = False
        return dict(self.inner(text=list(texts), **media, text_kwargs=text_options, return_tensors="pt"))

    def decode(self, ids: list[int]) -> str:
        return str(self.tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False))

    def save(self, folder: Path) -> None:
        with quiet_libraries():
            self.inner.save_pretrained(folder)

    def _components(self) -> list[Any]:
        return [self.inner, *filter(None, (getattr(self.inner, name, None) for name in _COMPONENTS))]

    def _options(self) -> set[str]:
        names = set(_WHISPER_OPTIONS if self.is_whisper else ())
        for part in self._components():
            names |= part.to_dict().keys() | getattr(getattr(part, "valid_kwargs", None), "__annotations__", {}).keys()
        fixed = (*self.inner.get_attributes(), *_FIXED_SETTINGS)
        return {name for name in names if name not in fixed and not name.endswith(("_type", "_class"))}

    def set_prefix(self, options: dict[str, Any]) -> None:
        """Sets the language and the task, whose tokens begin each of Whisper's transcripts."""
        language = options.get("language") or self.tokenizer.language
        task = options.get("task") or self.tokenizer.task or (language and "transcribe")
        if task and not language:
            raise InputError("model.processor.task needs a model.processor.language, such as en")
        try:
            self.tokenizer.set_prefix_tokens(language, task, predict_timestamps=False)
        except (ValueError, AttributeError, TypeError) as error:
            raise InputError(f"model.processor = {brief(options)}: {first_line(error)[:200]}") from None
        self.tokenizer.init_kwargs |= {"language": self.tokenizer.language, "task": task}  # saving reads these

    def _set_template(self, file: str | None) -> None:
        if file and (self.is_whisper or file == "chatml"):
            reason = "Whisper has no chats" if self.is_whisper else "chatml has no place for images or audio"
            raise InputError(f"model.chat_template = {file} is not possible, since {reason}; leave it out")
        if not self.is_whisper:
            template = read_template(Path(file)) if file else self.inner.chat_template or self.tokenizer.chat_template
            self.inner.chat_template = self.tokenizer.chat_template = template
        if self.tokenizer.pad_token is None:
            self.tokenizer.pad_token = self.tokenizer.eos_token


class _TextOnly:
    """Stands in for a processor that cannot be loaded without torchvision, which text does not need."""

    def __init__(self, name: str, trust_remote_code: bool) -> None:
        self.name, self.tokenizer = name, from_pretrained(transformers.AutoTokenizer, name, trust_remote_code)
        older_file = find_file(name, "chat_template.json")  # which only a processor reads
        self.chat_template = json.loads(older_file.read_bytes())["chat_template"] if older_file else None

    def __call__(self, text: list[str], text_kwargs: dict[str, Any], return_tensors: str) -> Any:
        return self.tokenizer(text, **text_kwargs, return_tensors=return_tensors)

    def to_json_string(self) -> str:
        return ""

    def save_pretrained(self, folder: Path) -> None:
        self.tokenizer.save_pretrained(folder)
        for file in (*_FILES, "video_preprocessor_config.json"):
            if path := find_file(self.name, file):
                shutil.copyfile(path, folder / file)


def _torchvision_error(name: str) -> InputError:
    return InputError(f"transformers needs a package for the processor of {name}: pip install torchvision")


def has_processor(name: str) -> bool:
    return any(find_file(name, file) for file in _FILES)


def per_token(inputs: dict[str, Tensor], shape: tuple[int, int] | None = None) -> list[str]:
    """Names the processor outputs that have an entry for each token. `shape` stands for that of missing ids."""
    rows = shape or inputs["input_ids"].shape
    tensors = {name: value for name, value in inputs.items() if isinstance(value, Tensor)}
    return [name for name, value in tensors.items() if value.shape[:2] == rows and not name.startswith(_NOT_PER_TOKEN)]


def beside_ids(inputs: dict[str, Tensor], tokens: int) -> dict[str, Tensor]:
    """The processor's outputs other than the ids and their mask, for the first `tokens` of a row."""
    cut = {name: inputs[name][:, :tokens] for name in per_token(inputs)} if "input_ids" in inputs else {}
    return {name: value for name, value in (inputs | cut).items() if name not in ("input_ids", "attention_mask")}


def followed_by_text(inputs: dict[str, Tensor], tokens: int, added: int) -> dict[str, Tensor]:
    """What `beside_ids` gave for a row of `tokens`, with zeros for `added` tokens of text."""
    padded = dict(inputs)
    for name in per_token(inputs, (1, tokens)):
        padded[name] = inputs[name].new_zeros(1, tokens + added, *inputs[name].shape[2:])
        padded[name][:, :tokens] = inputs[name]
    return padded


def offer_pillow_processors() -> None:
    """transformers 5.17 hides these classes without torchvision, only because a comment in their files names it."""
    for family in ("Idefics2", "Idefics3") if is_vision_available() else ():
        package, name = import_module(f"transformers.models.{family.lower()}"), f"{family}ImageProcessorPil"
        if getattr(getattr(package, name, None), "is_dummy", False):
            module = import_module(f".image_processing_pil_{family.lower()}", package.__name__)
            setattr(package, name, getattr(module, name))


def _read(name: str, trust_remote_code: bool, options: dict[str, Any]) -> Any:
    try:
        with quiet_libraries():
            offer_pillow_processors()
            processor = from_pretrained(transformers.AutoProcessor, name, trust_remote_code, **options)
    except Exception as error:  # the components' errors share no narrower class
        if "torchvision" in str(error).lower() and not is_torchvision_available():
            return _TextOnly(name, trust_remote_code)
        title = f"{name}, with model.processor" if options else name
        raise InputError(f"cannot load the processor of {title}: {first_line(error)}") from None
    if not hasattr(processor, "tokenizer"):
        raise InputError(f"{name} has a {type(processor).__name__}, and no processor with a tokenizer")
    return processor
