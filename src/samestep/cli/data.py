import json
from itertools import groupby, islice
from typing import TYPE_CHECKING, Annotated, Any

import typer

from samestep.cli.arguments import Settings, config_from
from samestep.errors import InputError

if TYPE_CHECKING:
    from samestep.data.rows import Rows

_COUNTS = ("records", "examples", "tokens", "target_tokens", "cut", "dropped")
_SHOWN_EXAMPLES, _SHOWN_TOKENS = 2, 200


def command(
    settings: Settings = None,
    dump: Annotated[bool, typer.Option("--dump", help="Print each example's tokens and weights.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the counts.")] = False,
) -> None:
    """Prepare the data and show what would be trained on."""
    if dump and as_json:
        raise InputError("give --dump or --json, not both")
    config = config_from(settings, needs=["data.train"])

    from samestep.build.inputs import Inputs
    from samestep.console import messages

    with messages():
        inputs = Inputs(config)
        rows, _, _ = inputs.train, inputs.eval, inputs.test
    if dump:
        for start, length in rows.examples():
            ids, weights = rows.corpus.tokens[start : start + length], rows.corpus.weights_of(start, length)
            print(json.dumps({"input_ids": ids.tolist(), "weights": weights.tolist()}))
    elif as_json:
        print(json.dumps({name: getattr(rows.counts, name) for name in _COUNTS}))
    else:
        _show(rows, inputs.tokenizer)


def _show(rows: "Rows", tokenizer: Any | None) -> None:
    from rich.console import Console
    from rich.text import Text

    out, counts = Console(markup=False, highlight=False, emoji=False, soft_wrap=True), rows.counts
    for name in _COUNTS:
        out.print(f"{name:<14}{getattr(counts, name):>14,}")
    out.print(f"{'rows':<14}{len(rows):>14,}")
    out.print(f"{'mean length':<14}{counts.tokens / counts.examples:>14,.1f}")
    for number, (start, length) in enumerate(islice(rows.examples(), _SHOWN_EXAMPLES), start=1):
        shown = min(length, _SHOWN_TOKENS)
        text = Text(f"\nExample {number}, {length:,} tokens; «these» are trained on:\n")
        pairs = zip(rows.corpus.tokens[start : start + shown], rows.corpus.weights_of(start, shown), strict=True)
        for trained, run in groupby(pairs, key=lambda pair: pair[1] > 0):
            ids = [int(token) for token, _ in run]
            words = tokenizer.decode(ids) if tokenizer is not None else " ".join(map(str, ids))
            words = "".join(c if c.isprintable() or c in "\n\t" else repr(c)[1:-1] for c in words)
            text.append(f"«{words}»" if trained else words, style="green" if trained else "dim")
        out.print(text + (" ..." if shown < length else ""))
