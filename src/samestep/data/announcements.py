"""Log messages that describe a dataset, and warn of records that were skipped, cut or dropped."""

import logging
from collections import Counter
from pathlib import PurePosixPath

from samestep.data.rows import Rows
from samestep.data.token_dataset import TokenDataset
from samestep.errors import some
from samestep.schedule import EpochInfo

log = logging.getLogger(__name__)


def announce(name: str, rows: Rows, is_stream: bool = False) -> None:
    """Log a dataset's size and formats. Of a stream, `rows` is only the first block."""
    counts, stats = rows.counts, rows.dataset.stats
    kind = f"rows of up to {rows.seq_len}, packing {rows.packing}"
    if rows.dataset.pairs:
        kind = f"pairs of up to {rows.seq_len} tokens a side"
    if rows.dataset.prompts:
        kind = f"prompts of up to {rows.longest_document} tokens"
    targets = "" if rows.dataset.prompts else f", {counts.target_tokens:,} targets"
    log.info(
        f"Data, {name}: {'a stream, which begins with ' if is_stream else ''}{counts.records:,} records "
        f"({', '.join(stats.shapes)}), {counts.tokens:,} tokens{targets}; "
        f"{len(rows):,} {kind}"
    )
    if limit := rows.dataset.files and rows.dataset.files[-1].max_records:
        log.info(f"Data, {name}: max_records stops at record {limit:,} of {rows.dataset.files[-1]}")
    if len(rows.dataset.files) > 1:
        log.info(f"Data, {name}: from {some(PurePosixPath(str(file)).name for file in rows.dataset.files)}")
    if stats.unused_columns:
        log.info(f"Data, {name}: columns not used: {some(sorted(stats.unused_columns), 8)}")


def announce_dropped_rows(epochs: EpochInfo, shuffled: bool) -> None:
    which = "" if not epochs.dropped_rows else ", other ones each time" if shuffled else ", always the last ones"
    total = (epochs.epoch_rows or 0) + epochs.dropped_rows
    log.info(f"train.drop_last leaves out {epochs.dropped_rows:,} of each epoch's {total:,} rows{which}")


def announce_feedback(name: str, rows: Rows) -> None:
    desirable = sum(document.annotation["label"] for document in rows.examples())
    counts = f"Data, {name}: {desirable:,} answers are desirable, and {len(rows) - desirable:,} undesirable"
    if 0 < desirable < len(rows):
        log.info(counts)
    else:
        log.warning(
            f"{counts}. So this set's loss only asks for {'likelier' if desirable else 'less likely'} answers, "
            "and it has no reward_margin"
        )


def announce_template_use(datasets: dict[str, TokenDataset]) -> None:
    """Log whether the training data goes through the chat template. Call it only if the tokenizer has one."""
    forms = Counter[str]()
    for name, dataset in datasets.items():
        forms += dataset.stats.forms
        warn_of_plain_prompts(name, dataset)
    if forms["chat"]:
        log.info("Chats are trained on in the chat template, and prompts for generation get it too")
    elif forms["text"] or forms["completion"]:
        log.info("The data is plain text, so prompts for generation get no chat template either")


def warn_of_plain_prompts(name: str, dataset: TokenDataset) -> None:
    if count := dataset.stats.forms["text" if dataset.prompts else "completion"]:
        which = "the" if count == dataset.stats.forms.total() else "some"  # the count includes held-out records
        use = "are given to the model" if dataset.prompts else "and their answers are trained on"
        log.warning(
            f"Data, {name}: {which} prompts {use} as plain text, without the model's chat template. "
            f"To make them chats, give the prompt the role instruction, like data.columns={{{_chat_roles(dataset)}}}"
        )


def _chat_roles(dataset: TokenDataset) -> str:
    if dataset.prompts is None:
        return "instruction: prompt" if dataset.pairs else "instruction: prompt, output: completion"
    formats, columns = dataset.stats.shapes, dataset.prompts.columns
    role = next((name for name in ("question", "text") if name in formats), "prompt")
    reference = f", output: {columns.get('completion', 'completion')}" if "prompt and completion" in formats else ""
    return f"instruction: {columns.get(role, role)}{reference}"


def warn_of_read_problems(name: str, rows: Rows) -> None:
    dataset, stats = rows.dataset, rows.dataset.stats
    files_by_note: dict[str, list[str]] = {}
    for file, note in stats.notes:
        files_by_note.setdefault(note, []).append(str(dataset.files[file]))
    for note, files in files_by_note.items():
        log.warning(f"{some(files)}: {note}")
    for remark, records in stats.remarks.items():
        log.warning(f"Data, {name}: in {records:,} records, {remark}")
    if stats.skipped:
        listed = "".join(f"\n  {dataset.files[file].describe(line, why)}" for file, line, why in stats.first_skipped)
        log.warning(f"Data, {name}: {stats.skipped:,} bad records are skipped, beginning with{listed}")


def warn_of_dropped_tokens(name: str, rows: Rows) -> None:
    counts, long = rows.counts, f"longer than data.seq_len = {rows.seq_len}"
    outcomes = {
        f"cut, being {long}": counts.cut,
        f"split, being {long}": counts.split,
        f"dropped, being {long}": counts.dropped_overlong,
        "dropped, having no token to train on": counts.dropped - counts.dropped_overlong,
    }
    if descriptions := [f"{number:,} {outcome}" for outcome, number in outcomes.items() if number]:
        fraction = counts.lost_tokens / max(1, counts.tokens + counts.lost_tokens)
        log.warning(
            f"Data, {name}: of {counts.records:,} records, {'; '.join(descriptions)}. "
            f"{counts.lost_tokens:,} tokens ({fraction:.1%}) are left out"
        )


def why_empty(rows: Rows) -> str:
    counts, dataset = rows.counts, rows.dataset
    files = some(map(str, dataset.files))
    if not len(dataset.lengths):
        return f"there is no {'good ' if dataset.stats.skipped else ''}record in {files}"
    if not counts.records:
        if dataset.pairs:
            return f"the fractions in data.eval and data.test leave it none of the {len(dataset.lengths) // 2} pairs"
        return (
            f"the fractions in data.eval and data.test leave it none of the {len(dataset.lengths)} records; a text "
            "file is one record, unless data.text_unit is paragraph or line"
        )
    if counts.dropped_overlong and dataset.prompts:
        return f"every prompt of {files} is longer than data.seq_len = {rows.seq_len}; raise it"
    if counts.dropped_overlong:
        return f"no record of {files} has a target left within data.seq_len = {rows.seq_len}; raise it"
    return f"no record of {files} has a token to train on"
