"""Writes a checkpoint's export to a local folder or a URL."""

import tempfile
from pathlib import Path

from samestep import storage
from samestep.checkpoint.run_folder import EXPORT_MARKER, exported_step, mark_export
from samestep.checkpoint.store import Checkpoint
from samestep.errors import InputError, RunError, reraise_as
from samestep.export.convert import export_checkpoint, replaced_by
from samestep.report import card
from samestep.storage import Place


def publish_export(checkpoint: Checkpoint, to: Place, precision: str | None = None, merge: bool = False) -> Place:
    """At a URL, the marker file says that the export is outdated until its last file has been uploaded."""
    if isinstance(to, Path):
        return export_checkpoint(checkpoint, to, precision, merge)
    with reraise_as(RunError, f"cannot write the export {to}", OSError):
        existing = to.files()
        if existing and exported_step(to) is None:
            raise InputError(f"{to} is there already and is not an export; choose a new or empty folder")
        with tempfile.TemporaryDirectory() as scratch:
            local = export_checkpoint(checkpoint, Path(scratch, "model"), precision, merge)
            card.keep_edited_card(local, to)
            names = storage.files(local).keys() - {EXPORT_MARKER}
            mark_export(to, None)
            for name in replaced_by(names, existing.keys() - names):
                (to / name).unlink()
            for name in (*names, EXPORT_MARKER):
                storage.copy(local / name, to / name)
    return to
