"""The example notebook, in a real Jupyter kernel."""

import shutil
from pathlib import Path
from xml.etree import ElementTree

import nbformat
from jupyter_client.manager import KernelManager
from nbclient import NotebookClient

import jobs
from answering import chat_model

EXAMPLES = Path(__file__).parents[2] / "examples"

# It holds the run at one step until the test has interrupted the kernel, so that the test depends on no timing.
HOLD = """
import functools, os, time

class Hold(samestep.Callback):
    def on_step_start(self, state):
        if state.step == 2:
            print("holding", flush=True)
            while not os.path.exists("interrupted"):
                time.sleep(0.01)

samestep.Trainer = functools.partial(samestep.Trainer, callbacks=[Hold()])
"""


class Interrupting(NotebookClient):
    def process_message(self, message, cell, index):
        if message["content"].get("text", "").strip().endswith("holding"):
            self.km.interrupt_kernel()
            Path(self.resources["metadata"]["path"], "interrupted").touch()
        return super().process_message(message, cell, index)


def shown(cell, kind):
    return [output.data[kind] for output in cell.outputs if output.output_type == "display_data"]


def test_the_notebook_trains_with_curves_and_goes_on_after_an_interrupt(tmp_path):
    notebook = nbformat.read(EXAMPLES / "notebook.ipynb", as_version=4)
    nbformat.validate(notebook)
    cells = {cell.id: cell for cell in notebook.cells}
    assert not any(cell.get("outputs") for cell in notebook.cells)
    (folder := tmp_path / "examples").mkdir()
    shutil.copy(EXAMPLES / "chats.jsonl", folder)
    cells["load"].source = cells["load"].source.replace("HuggingFaceTB/SmolLM2-135M-Instruct", chat_model(tmp_path))
    cells["train"].source = cells["train"].source.replace('"3 epochs"', "6")

    new_cell, again = nbformat.v4.new_code_cell, cells["train"].source.replace("runs/notebook", "runs/interrupted")
    interrupted, resumed = new_cell(again, metadata={"tags": ["raises-exception"]}), new_cell(again)
    same = new_cell("assert all(map(torch.equal, model.parameters(), whole.parameters()))")
    notebook.cells += [new_cell("import torch\nwhole = model"), new_cell(cells["load"].source + HOLD)]
    notebook.cells += [interrupted, resumed, same]
    options = {"km": KernelManager(), "timeout": 600, "resources": {"metadata": {"path": str(folder)}}}
    Interrupting(notebook, **options).execute(cleanup_kc=True)

    (error,) = (output for output in interrupted.outputs if output.output_type == "error")
    assert error.traceback == ["SIGINT: saved at step 3 of 6. The same command resumes from there."]
    whole, other = ({"output": tmp_path / "runs" / name} for name in ("notebook", "interrupted"))
    assert jobs.results(other) == jobs.results(whole) and len(jobs.records(other, "restart")) == 1
    jobs.assert_identical(jobs.stored(other), jobs.stored(whole))

    for cell in (cells["train"], resumed):
        (bar,) = (page for page in shown(cell, "text/html") if "<progress" in page)
        assert '<progress value="6" max="6"' in bar
        (curves,) = (page for page in shown(cell, "text/html") if "<svg" in page)
        loss = ElementTree.fromstring(curves)[0]
        assert loss[0].text == "Loss"
        assert [len(line.get("points").split()) for line in loss.findall("{*}polyline")] == [6, 2]
    assert "execute_result" in [output.output_type for output in cells["generate"].outputs]
