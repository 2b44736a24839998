"""An export through llama.cpp's own converter and programs. docs/export.md says how to install them."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

from samestep import Trainer

import jobs
import plain

CONVERTER = Path(os.environ.get("LLAMA_CPP_SOURCE", "llama.cpp"), "convert_hf_to_gguf.py")
QUESTION = [{"role": "user", "content": "Who are you?"}]
ANSWER = "I am Step, a small model."


def output_of(*words):
    done = subprocess.run([*map(str, words)], capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("llama-completion"), reason="llama.cpp's programs are not on the PATH")
@pytest.mark.skipif(not CONVERTER.exists(), reason="LLAMA_CPP_SOURCE does not name llama.cpp's source folder")
def test_the_gguf_of_a_tuned_smollm_gives_the_same_tokens_and_greedy_answer(smollm, write, tmp_path):
    chat = [*QUESTION, {"role": "assistant", "content": ANSWER}]
    config = {
        "output": str(tmp_path / "run"),
        "model": {"name": smollm, "lora": {"rank": 8}},
        "data": {"train": write("chat.jsonl", [{"messages": chat}])},
        "train": {"length": 10, "batch_size": 1, "precision": "fp32"},
        "optimizer": {"lr": 1e-3},
        "layout": {"device": "cpu"},
        "log": {"to": []},
    }
    jobs.fit(config)
    folder, gguf = Trainer(config).export(tmp_path / "merged", merge=True), tmp_path / "model.gguf"
    python = os.environ.get("LLAMA_CPP_PYTHON", sys.executable)
    output_of(python, CONVERTER, folder, "--outfile", gguf, "--outtype", "f32")

    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, tokenize=False)
    text = prompt + "It's 12345.6 km to Zürich,\tor 北京?"
    listed = output_of("llama-tokenize", "-m", gguf, "--ids", "--log-disable", "--no-escape", "-p", text)
    assert json.loads(listed) == tokenizer(text).input_ids

    ids = torch.tensor([tokenizer(prompt).input_ids])
    greedy = plain.load(folder).generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=24, do_sample=False)
    assert tokenizer.decode(greedy[0, ids.shape[1] :]) == ANSWER + tokenizer.eos_token
    # llama.cpp applies the template that is in the GGUF, and has to stop by itself.
    options = ["--jinja", "--single-turn", "--no-display-prompt", "--temp", 0, "-n", 24, "-c", 256, "-t", 1]
    said = output_of("llama-completion", "-m", gguf, *options, "-p", QUESTION[0]["content"])
    assert said.strip().removesuffix("[end of text]").strip() == ANSWER
