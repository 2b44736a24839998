import sys
from typing import Annotated

import typer

from samestep.errors import InputError, reraise_as


def command(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", help="Run folders, finished or live: paths or URLs.")],
    to: Annotated[str, typer.Option(metavar="FILE.html", help="The page to write or replace.")] = "report.html",
    sort: Annotated[
        str | None, typer.Option(metavar="METRIC", help="Sort the runs by this metric, such as accuracy or train_loss.")
    ] = None,
) -> None:
    """Write a self-contained HTML page with the runs' curves, samples and time per phase."""
    if not to.lower().endswith((".html", ".htm")):  # A typo must not overwrite one of the run's files.
        raise InputError(f"--to {to}: the name should end in .html")

    from samestep import storage
    from samestep.console import messages
    from samestep.report import page
    from samestep.report.run import read_runs

    target, library = storage.place(to), page.plotly_script()
    with messages():
        text = page.render(read_runs(runs), library, sort)
    with reraise_as(InputError, f"cannot write {target}", OSError):
        if not isinstance(target, storage.Url):
            target.parent.mkdir(parents=True, exist_ok=True)
        storage.write_text(target, text)
    print(f"Wrote {target}", file=sys.stderr)
