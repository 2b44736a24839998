"""Word and character errors as sums, so that any split of a dataset over ranks gives the same rates."""

import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

from samestep.modalities.audio.extra import need


class Errors(NamedTuple):
    word_errors: int = 0  # substitutions, deletions and insertions
    words: int = 0  # of the references
    character_errors: int = 0
    characters: int = 0

    def rates(self) -> dict[str, float]:
        return {"wer": self.word_errors / max(1, self.words), "cer": self.character_errors / max(1, self.characters)}


def count_errors(references: Sequence[str], transcripts: Sequence[str], normalize: bool = True) -> Errors:
    """Runs of white space are one space. `normalize` also ignores letter case and punctuation."""
    if not references:
        return Errors()
    jiwer, sums = need("jiwer"), []
    texts = [[_normalized(text, normalize) for text in side] for side in (references, transcripts)]
    for alignment in (jiwer.process_words(*texts), jiwer.process_characters(*texts)):
        missed = alignment.substitutions + alignment.deletions
        sums += [missed + alignment.insertions, missed + alignment.hits]
    return Errors(*sums)


def _normalized(text: str, normalize: bool) -> str:
    if normalize:
        text = unicodedata.normalize("NFKC", text).casefold().replace("\u2019", "").replace("'", "")
        text = "".join(" " if unicodedata.category(char).startswith("P") else char for char in text)
    return " ".join(text.split())
