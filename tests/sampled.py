"""Runs that train on their own samples, and GRPO in plain PyTorch."""

import json
from pathlib import Path

import torch

import families
import jobs
import templates
from layouts import configure

#: A tenth of the tokens end an answer, so that the answers of a random model have many lengths.
STOPS = list(range(40, 66))
PROMPTS = [
    {"prompt": "Count to three:", "kind": "varied"},
    {"prompt": [{"role": "user", "content": "Hi"}], "kind": "varied"},
    {"prompt": "All get the same.", "kind": "equal"},
    {"prompt": "Some get none, oh", "kind": "partly"},
]
#: Every call adds a line to samples.jsonl, beside the file.
REWARDS = """
import json, pathlib

def varied(prompts, completion_ids, kind, **columns):
    values = [sum(ids) % 7 / 3 for ids in completion_ids]
    rewards = [
        0.1 if how == "equal" else None if how == "partly" and index % 4 == 1 else value
        for index, (how, value) in enumerate(zip(kind, values))
    ]
    with pathlib.Path(__file__).with_name("samples.jsonl").open("a") as file:
        print(json.dumps(list(zip(prompts, completion_ids, rewards))), file=file)
    return rewards
"""
TOKENIZER = templates.tokenizer_with(templates.CHATML)


def model_with_tokenizer(folder, family):
    if not folder.exists():
        model = families.make(family)
        with torch.random.fork_rng():
            torch.manual_seed(0)
            model.resize_token_embeddings(len(TOKENIZER), mean_resizing=False)
        model.generation_config.eos_token_id = STOPS
        for part in (model, TOKENIZER):
            part.save_pretrained(folder)
    return str(folder)


def grpo(setup, tmp_path, family="llama", layout=None, records=PROMPTS, options=None, output="run", **settings):
    rewards = tmp_path / f"{output}-rewards" / "rewards.py"
    rewards.parent.mkdir(exist_ok=True)
    rewards.write_text(REWARDS)
    options = {"kind": "grpo", "rewards": [f"{rewards}:varied"], "group_size": 4, **(options or {})}
    defaults = {f"objective__{key}": value for key, value in options.items()}
    defaults |= {"model__name": model_with_tokenizer(tmp_path / family, family), "sampling__max_new_tokens": 12}
    # With next to no momentum, each checkpoint holds its own step's gradient.
    defaults |= {"optimizer__momentum": 1e-30, "checkpoint__every": 1, "checkpoint__keep": None, "output": output}
    return configure(setup, family, {"micro_batch_tokens": 96} | (layout or {}), records, **defaults | settings)


def prompt_ids(prompt):
    if isinstance(prompt, str):
        return TOKENIZER(prompt).input_ids
    return TOKENIZER.apply_chat_template(prompt, add_generation_prompt=True, return_dict=False)


def groups_of(config, call=0, tokenize=prompt_ids):
    """What the reward function got and gave in one call: for each group, (prompt ids, answer ids, reward)."""
    lines = Path(f"{config['output']}-rewards", "samples.jsonl").read_text().splitlines()
    samples = [(tokenize(prompt), ids, reward) for prompt, ids, reward in json.loads(lines[call])]
    size = config["objective"]["group_size"]
    return [samples[first : first + size] for first in range(0, len(samples), size)]


def logprobs(model, prompt, answer, temperature=1.0):
    logits = model(input_ids=torch.tensor([prompt + answer]), use_cache=False).logits[0, len(prompt) - 1 : -1]
    return (logits / temperature).log_softmax(-1)[range(len(answer)), answer]


def is_stopped(answer):
    return answer[-1] in (*STOPS, *TOKENIZER.convert_tokens_to_ids([TOKENIZER.eos_token, "<|im_end|>"]))


def plain_loss(model, groups, options=None, *, old=None, initial=None, temperature=1.0, logprobs=logprobs):
    """`old` is the model that sampled, if it is not `model`."""
    options, losses = options or {}, []
    for group in groups:
        rewards = torch.tensor([reward for *_, reward in group if reward is not None], dtype=torch.float64)
        has_signal = len(rewards.unique()) > 1
        scale = rewards.std() + 1e-4 if has_signal and options.get("scale_by_std", True) else 1
        for prompt, answer, reward in group:
            if (options.get("drop_cut_off") and not is_stopped(answer)) or (
                options.get("drop_no_signal") and not has_signal
            ):
                continue
            advantage = float((reward - rewards.mean()) / scale) if has_signal and reward is not None else 0.0
            now = logprobs(model, prompt, answer, temperature)
            log_ratio = now - logprobs(old or model, prompt, answer, temperature).detach()
            ratio = (log_ratio.mean().expand_as(now) if options.get("ratio") == "sequence" else log_ratio).exp()
            low = options.get("clip_low", 0.2)
            loss = -torch.min(ratio * advantage, ratio.clamp(1 - low, 1 + options.get("clip_high", low)) * advantage)
            if weight := options.get("kl_weight"):
                difference = logprobs(initial, prompt, answer, temperature).detach() - now
                loss = loss + weight * (difference.exp() - difference - 1) * log_ratio.exp()
            losses.append(loss)
    return torch.cat(losses).mean()


def gradients_at(config, step):
    return jobs.stored(config, "optimizer/", "/momentum_buffer", step)


def gradients_of(loss, model):
    names, weights = zip(*((n, w) for n, w in model.named_parameters() if w.requires_grad), strict=True)
    return dict(zip(names, torch.autograd.grad(loss, weights), strict=True))
