"""What `samestep data` prints about speech."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from rich.console import Console

from samestep.data import summary
from samestep.data.sampler import Sampler
from samestep.errors import some
from samestep.modalities.speech.collator import frames_and_labels
from samestep.modalities.speech.dataset import SpeechDataset
from samestep.modalities.speech.rows import Utterance, utterance

_SHOWN_EXAMPLES, _SHOWN_LABELS = 3, 20

counts = summary.counts


def examples(sampler: Sampler) -> Iterator[dict[str, Any]]:
    """The examples without augmentation. The first `frames` ids are placeholders, or BEST-RQ's labels."""
    for source in sampler.sources:
        records = (_as_record(utterance(document)) for document in source.rows.examples())
        pairs = ({"chosen": chosen, "rejected": next(records)} for chosen in records)
        yield from pairs if source.rows.dataset.pairs else records


def _as_record(item: Utterance) -> dict[str, Any]:
    ids, weights = item.read()
    ids = ids if item.dataset.special_tokens else _labels(item)
    return {"input_ids": ids.tolist(), "weights": weights.tolist(), "frames": item.audio.frames}


def show(sampler: Sampler, tokenizer: Any | None) -> None:
    out = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    for source, taken in zip(sampler.sources, sampler.taken(sampler.timeline.total_rows), strict=True):
        rows, dataset = source.rows, source.rows.dataset
        assert isinstance(dataset, SpeechDataset)
        manifest, skipped, settings = dataset.manifest, dataset.stats.skipped, dataset.front_end.settings
        clips = np.unique(dataset.clips)
        seconds = manifest.samples[clips] / manifest.rates[clips]
        summary_rows = {
            "clips": f"{rows.counts.records + skipped:,}",
            "dropped": f"{rows.counts.dropped + skipped:,}",
            "cut": f"{rows.counts.cut:,}",
            "rows": f"{len(rows):,}",
            "frames and tokens": f"{rows.counts.tokens:,}" + f" at speed {dataset.slowest:g}" * (dataset.slowest < 1),
            "target tokens": f"{rows.counts.target_tokens:,}",
            "epochs in the run": f"{taken / len(rows):,.2f}",
            "frame": f"{dataset.front_end.width} numbers of {settings.features}, every {10 * settings.stride} ms",
            "audio": f"{seconds.sum() / 3600:,.2f} hours, with any held-out share",
            "seconds per clip": f"{seconds.min():.2f} to {seconds.max():.2f}, median {np.median(seconds):.2f}",
            "sample rates": some(f"{rate} Hz" for rate in np.unique(manifest.rates[clips])),
        }
        out.print(source.name, style="bold")
        for name, value in summary_rows.items():
            out.print(f"  {name:<20}{value}")
        sides = [", chosen", ", rejected"] if dataset.pairs else [""]
        for side, item in zip(sides * _SHOWN_EXAMPLES, map(utterance, rows.examples()), strict=False):
            out.print(f"\n{item.clip.origin}{side}; «these» are trained on:")
            out.print(f"[{item.clip.seconds:.2f} s as {item.audio.frames:,} frames]{_trained(item, tokenizer)}")
        out.print()


def _trained(item: Utterance, tokenizer: Any) -> str:
    if not item.dataset.special_tokens:
        labels = _labels(item)[1:].tolist()
        return f"«{' '.join(map(str, labels[:_SHOWN_LABELS]))}{' ...' * (len(labels) > _SHOWN_LABELS)}»"
    start, *ids = item.read()[0][item.audio.frames :].tolist()
    words = f"{tokenizer.decode([start])}«{tokenizer.decode(ids)}»"
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in words)  # no escape codes


def _labels(item: Utterance) -> Any:
    return frames_and_labels(item)[1]
