"""What `samestep data` prints about speech."""

from collections.abc import Iterator
from itertools import islice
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


def examples(plan: Sampler) -> Iterator[dict[str, Any]]:
    """At their own speed. The first `frames` ids only hold places, or else are BEST-RQ's labels."""
    for each in (utterance(document) for source in plan.sources for document in source.rows.examples()):
        ids, weights = each.read()
        ids = ids if each.recordings.marks else _labels(each)
        yield {"input_ids": ids.tolist(), "weights": weights.tolist(), "frames": each.heard.frames}


def show(plan: Sampler, tokenizer: Any | None) -> None:
    out = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    for source, taken in zip(plan.sources, plan.taken(plan.timeline.total_rows), strict=True):
        rows, store = source.rows, source.rows.store
        assert isinstance(store, SpeechDataset)
        manifest, skipped, settings = store.manifest, store.stats.skipped, store.front_end.settings
        seconds = manifest.samples[store.clips] / manifest.rates[store.clips]
        figures = {
            "clips": f"{rows.counts.records + skipped:,}",
            "dropped": f"{rows.counts.dropped + skipped:,}",
            "cut": f"{rows.counts.cut:,}",
            "rows": f"{len(rows):,}",
            "frames and tokens": f"{rows.counts.tokens:,}" + f" at speed {store.slowest:g}" * (store.slowest < 1),
            "target tokens": f"{rows.counts.target_tokens:,}",
            "epochs in the run": f"{taken / len(rows):,.2f}",
            "frame": f"{store.front_end.width} numbers of {settings.features}, every {10 * settings.stride} ms",
            "audio": f"{seconds.sum() / 3600:,.2f} hours, with any held-out share",
            "seconds per clip": f"{seconds.min():.2f} to {seconds.max():.2f}, median {np.median(seconds):.2f}",
            "sample rates": some(f"{rate} Hz" for rate in np.unique(manifest.rates[store.clips])),
        }
        out.print(source.name, style="bold")
        for name, figure in figures.items():
            out.print(f"  {name:<20}{figure}")
        for each in map(utterance, islice(rows.examples(), _SHOWN_EXAMPLES)):
            out.print(f"\n{each.clip.origin}; «these» are trained on:")
            out.print(f"[{each.clip.seconds:.2f} s as {each.heard.frames:,} frames]{_trained(each, tokenizer)}")
        out.print()


def _trained(each: Utterance, tokenizer: Any) -> str:
    if not each.recordings.marks:
        labels = _labels(each)[1:].tolist()
        return f"«{' '.join(map(str, labels[:_SHOWN_LABELS]))}{' ...' * (len(labels) > _SHOWN_LABELS)}»"
    start, *ids = each.read()[0][each.heard.frames :].tolist()
    words = f"{tokenizer.decode([start])}«{tokenizer.decode(ids)}»"
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in words)  # no escape codes


def _labels(each: Utterance) -> Any:
    return frames_and_labels(each)[1]
