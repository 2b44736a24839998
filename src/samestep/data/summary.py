"""What `samestep data` prints."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

import numpy as np
from rich.console import Console
from rich.text import Text

from samestep.data.rows import Rows
from samestep.data.sampler import Sampler
from samestep.data.scored import token_types
from samestep.data.selection import Counts
from samestep.data.token_dataset import Document

_COUNTS = ("records", "examples", "tokens", "target_tokens", "cut", "dropped")
_SHOWN_EXAMPLES, _SHOWN_TOKENS, _BAR_WIDTH = 2, 200, 40
_SHOWN_SEGMENTS, _LONG_RUN, _SHOWN_PROMPT_TOKENS = 8, 16, 1000


def examples(sampler: Sampler) -> Iterator[dict[str, Any]]:
    for rows in (rows for source in sampler.sources for rows in source.in_file_order()):
        documents = rows.examples()
        for document in documents:
            tokens = _as_record(document)
            if rows.dataset.pairs:
                tokens = {"chosen": tokens, "rejected": _as_record(next(documents))}
            yield tokens if rows.dataset.prompts else tokens | document.annotation


def _as_record(document: Document) -> dict[str, Any]:
    ids, weights = document.read()
    if not document.dataset.scored:
        return {"input_ids": ids.tolist(), "weights": weights.tolist()}
    types = token_types(document)
    return {"input_ids": ids.tolist()} | ({} if types is None else {"token_type_ids": types.tolist()})


def counts(sampler: Sampler) -> dict[str, int]:
    """Bad records that were skipped count as read and dropped."""
    total = sum((_with_skipped(rows) for source in sampler.sources for rows in source.in_file_order()), Counts())
    return {name: getattr(total, name) for name in _COUNTS}


def show(sampler: Sampler, tokenizer: Any | None) -> None:
    out = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    # A run on a stream has no known length if that is given in epochs.
    in_epochs = any(length.unit == "epochs" for length in sampler.length.alternatives)
    has_length = all(source.size for source in sampler.sources) or not in_epochs
    taken = sampler.taken(sampler.timeline.total_rows) if has_length else [0] * len(sampler.sources)
    for source, rows_taken in zip(sampler.sources, taken, strict=True):
        rows = source.rows
        out.print(source.name + ("" if source.size else " (the first block of a stream)"), style="bold")
        stats = {name.replace("_", " "): f"{getattr(_with_skipped(rows), name):,}" for name in _COUNTS}
        stats["rows"] = f"{len(rows):,}"
        if rows.dataset.prompts:  # the targets are sampled
            del stats["target tokens"]
        if rows.packing != "none":  # without packing, rows are not filled
            stats["packing efficiency"] = f"{rows.counts.tokens / max(1, len(rows) * rows.seq_len):.1%}"
        elif not rows.dataset.pairs:
            stats["tokens per row"] = f"{rows.counts.tokens / max(1, len(rows)):,.1f}"
        if source.size:
            stats["epochs in the run"] = f"{rows_taken / source.size:,.2f}"
        for name, value in stats.items():
            out.print(f"  {name:<20}{value:>16}")
        out.print(f"\n  {'Sides' if rows.dataset.pairs else 'Examples'} by length, in tokens")
        shortest = next((power for power, count in enumerate(rows.histogram) if count), 0)
        for power, count in enumerate(rows.histogram[shortest:], start=shortest):
            bar = "#" * -(-_BAR_WIDTH * count // max(rows.histogram))
            out.print(f"  {f'up to {2**power:,}':<20}{count:>16,} {bar}")
        sides = [", chosen", ", rejected"] if rows.dataset.pairs else [""]
        titles = [f"{number}{side}" for number in range(1, _SHOWN_EXAMPLES + 1) for side in sides]
        for title, document in zip(titles, rows.examples(), strict=False):
            if rows.dataset.prompts:
                out.print(f"\nPrompt {title}, {document.length:,} tokens, as the model gets it:")
                out.print(_printable(_shortened(document.read()[0], False, tokenizer, _SHOWN_PROMPT_TOKENS)))
                continue
            values = "".join(f", {name} {value!r}" for name, value in document.annotation.items())
            marks = "" if rows.dataset.scored else "; «these» are trained on"
            out.print(f"\nExample {title}, {document.length:,} tokens{values}{marks}:")
            out.print(_with_targets_marked(document, tokenizer))
        out.print()


def _with_skipped(rows: Rows) -> Counts:
    skipped = rows.dataset.stats.skipped
    return rows.counts + Counts(records=skipped, dropped=skipped)


def _with_targets_marked(document: Document, tokenizer: Any | None) -> Text:
    """Decode a document with its targets marked. Long segments are shortened, so that the answer stays visible."""
    text, (ids, weights) = Text(), document.read()
    weights *= not document.dataset.scored
    segments = np.split(np.arange(len(ids)), 1 + np.flatnonzero(np.diff(weights > 0)))
    for indices in segments[:_SHOWN_SEGMENTS]:
        trained = bool(weights[indices[0]])
        piece = _printable(_shortened(ids[indices], trained, tokenizer, _SHOWN_TOKENS))
        text.append(f"«{piece}»" if trained else piece, style="green" if trained else "dim")
    return text + (" ..." if len(segments) > _SHOWN_SEGMENTS else "")


def _printable(text: str) -> str:
    """Without escape codes."""
    return "".join(c if c.isprintable() or c in "\n\t" else repr(c)[1:-1] for c in text)


def _shortened(ids: np.ndarray, trained: bool, tokenizer: Any | None, limit: int) -> str:
    """Decode a segment without its middle. A long run of one untrained token is shown once, with its count."""
    runs = list[tuple[int, int]]()
    for token, group in groupby(ids.tolist()):
        count = len(list(group))
        runs += [(token, 1)] * count if trained or count < _LONG_RUN else [(token, count)]

    def decoded(part: list[tuple[int, int]]) -> str:
        piece = ""
        for count, group in groupby(part, key=lambda run: run[1]):
            tokens = [token for token, _ in group]
            piece += tokenizer.decode(tokens) if tokenizer is not None else " ".join(map(str, tokens))
            piece += f"[x{count}]" * (count > 1)
        return piece

    half = limit // 2
    if len(runs) <= limit:
        return decoded(runs)
    left_out = sum(count for _, count in runs[half:-half])
    return f"{decoded(runs[:half])} [... {left_out:,} tokens ...] {decoded(runs[-half:])}"
