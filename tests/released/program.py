"""A user's program, written against f00199e. It uses all that docs/python.md and docs/architecture.md offered then.

Do not adapt it to a change in samestep: it stands for programs that we cannot edit. The release wrote program.json:

    OMP_NUM_THREADS=1 PYTHONPATH=/tmp/release/src:tests python -m released.program
"""

import dataclasses
import json
import multiprocessing
import os
import socket
import tempfile
from collections.abc import Mapping
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers

import samestep
import samestep.api
from samestep import Callback, Config, InputError, Requests, RunError, State, Trainer, register
from samestep.types import Batch, Head, Metrics, Objective, Part

from released import stored

WORDS = ["<s>", "</s>", "?", "what", "is", "the", "sum", "of", "and", *map(str, range(23))]


class OurConfig(hf.LlamaConfig):
    model_type = "our_llama"


class OurModel(hf.LlamaForCausalLM):
    config_class = OurConfig


class GentleMLP(torch.nn.Module):
    def __init__(self, old):
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = old.gate_proj, old.up_proj, old.down_proj

    def forward(self, hidden):
        return self.down_proj(torch.tanh(self.gate_proj(hidden)) * self.up_proj(hidden))


def word_tokenizer():
    core = Tokenizer(models.WordLevel({word: at for at, word in enumerate(WORDS)}, "?"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return hf.PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>")


def sum_as_text(record):
    total = record["a"] + record["b"]
    return {"text": f"what is the sum of {record['a']} and {record['b']} ?" + f" {total}" * (1 + total % 3)}


class Focal(Objective):
    """Weighs hard targets, late targets and the second source more. It reads the head twice."""

    def count(self, batch: Batch) -> torch.Tensor:
        return batch.target_weights.sum()

    def __call__(self, batch: Batch, head: Head) -> tuple[torch.Tensor, Metrics]:
        with torch.no_grad():
            _, losses, _ = head.cross_entropy(batch.target_weights)
        positions = batch.position_ids.flatten()[batch.target_positions]
        scales = (1 - torch.exp(-losses)) * (1 + positions / 10) * (1 + batch.sources[batch.target_documents])
        loss, losses, hits = head.cross_entropy(weights=batch.target_weights * scales)

        documents = len(batch.lengths) - batch.fillers
        targets = torch.tensor(len(batch.target_ids))
        real = batch.attention_mask.flatten().nonzero()[: batch.boundaries[documents], 0]
        by_document = torch.zeros(documents).index_add(0, batch.target_documents, losses)
        return loss, {
            "plain_loss": (losses.sum(), targets),
            "document_loss": (by_document.sum(), torch.tensor(documents)),
            "hit_rate": (hits.sum(), targets),
            "documents": (torch.tensor(documents), None),
            "real_tokens": (torch.tensor(batch.tokens), None),
            "sum_of_inputs": (batch.input_ids.flatten()[real].sum(), None),
            "sum_of_targets": (batch.target_ids.sum(), None),
            "extra_inputs": (torch.tensor(len(batch.per_token) + len(batch.per_document)), None),
        }

    def derive(self, values: Mapping[str, float]) -> dict[str, float]:
        return {"focal_ratio": values["loss"] / values["plain_loss"]}


class Inspecting:
    """An objective that inherits nothing. It notes what a batch says about the layout, and checks that it is true."""

    def __init__(self, seen):
        self.seen, self.focal = seen, Focal()
        self.count, self.derive = self.focal.count, self.focal.derive

    def __call__(self, batch, head):
        if batch.fillers:
            self.seen.add("fillers")
            assert (batch.target_documents < len(batch.lengths) - batch.fillers).all()
        assert batch.boundaries.diff().tolist() == list(batch.lengths)
        assert torch.equal(batch.map(torch.clone).target_ids, batch.target_ids)
        if (part := batch.part) is not None:
            own = batch.own()
            self.seen.add(f"a part of {len(part.places)}")
            assert own.part is None and part.host_places.tolist() == part.places.tolist()
            assert torch.equal(own.input_ids, batch.input_ids[:, part.places[part.rank]])
            assert torch.equal(own.target_ids, batch.target_ids[part.targets])
            predicting = batch.input_ids[0, batch.target_positions[part.targets]]
            assert torch.equal(own.input_ids[0, part.target_positions], predicting)
            assert part.origins is None or torch.equal(own.input_ids[:, part.origins], batch.input_ids)
        return self.focal(batch, head)


class Diary(Callback):
    """Has every hook, and makes every request."""

    name = "diary"

    def __init__(self, label):
        self.label, self.calls, self.saves, self.norms = label, [], [], []

    def on_start(self, state: State):
        self.calls.append(f"start {state.step}")

    def on_epoch_start(self, state):
        self.calls.append(f"epoch_start {state.epoch}")

    def on_step_start(self, state):
        self.calls.append(f"step_start {state.step}")

    def on_before_update(self, state, gradients):
        self.norms.append(float(gradients["model.layers.0.mlp.up_proj.weight"].norm()))

    def on_step_end(self, state, requests: Requests):
        self.calls.append(f"step_end {state.step}")
        requests.log |= state.step == 1
        requests.keep |= state.step == 1
        requests.snapshot |= state.step == 2
        requests.evaluate |= state.step in (2, 5)
        requests.stop |= state.step == 4

    def add_metrics(self, state, record):
        return {"label": self.label, "half_step": (state.step, 2)}

    def on_metrics(self, state, record):
        if record["kind"] in ("train", "eval"):
            self.calls.append(f"metrics {record['kind']} {record['step']}")

    def on_log(self, state, record):
        self.calls.append(f"log {record['kind']} {record['step']}")

    def on_epoch_end(self, state, requests):
        self.calls.append(f"epoch_end {state.epoch}")
        requests.save = True

    def on_evaluate(self, state, records, requests):
        self.calls.append(f"evaluate {state.step} {[record['set'] for record in records]}")
        requests.finish |= state.step == 5

    def on_save(self, state, path):
        self.saves.append([state.step, path.name])

    def on_error(self, state, error):
        self.calls.append(f"error {type(error).__name__}")

    def on_end(self, state):
        self.calls.append(f"end {state.step}")

    def state_dict(self):
        return {"norms": self.norms}

    def load_state_dict(self, saved):
        self.norms = saved["norms"]


def language_config(folder, **sections):
    """Registers the parts that the config names, and writes the model and the data."""
    register.family("our_llama", config=OurConfig, model=OurModel, replace={"LlamaMLP": GentleMLP})
    register.tokenizer("words", word_tokenizer)
    register.shape("sums", ["a", "b"], sum_as_text, version=2)
    register.objective("focal", Focal)
    register.optimizer("nadam", lambda params, lr, weight_decay: torch.optim.NAdam(params, lr, eps=1e-4))
    register.schedule("square", lambda done: (1 - done) ** 2)

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = OurModel(OurConfig(vocab_size=len(WORDS), bos_token_id=0, eos_token_id=1, **sizes))
    fill(model).save_pretrained(folder / "model")
    for name, firsts in {"small": range(5), "large": range(7, 11), "held": range(2, 5)}.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps({"a": a, "b": a * a % 7}) + "\n" for a in firsts))
    sources = [str(folder / "small.jsonl"), str(folder / "large.jsonl")]
    return {
        "output": str(folder / "run"),
        "model": {"name": str(folder / "model"), "tokenizer": "words"},
        "data": {"train": sources, "eval": str(folder / "held.jsonl"), "packing": "none", "seq_len": 32},
        "objective": {"kind": "focal"},
        "train": {"batch_size": 3, "length": 7, "precision": "fp32"},
        "optimizer": {"kind": "nadam", "lr": 0.01},
        "schedule": {"kind": "square"},
        "layout": {"device": "cpu"},
        "log": {"to": []},
    } | sections


def fill(module):
    """Weights that depend on no library's initialisation."""
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for _, weight in sorted(module.named_parameters()):
            weight.copy_(torch.rand(weight.shape, generator=generator) - 0.5)
    return module


def without_timings(records):
    return [{key: record[key] for key in record if key not in stored.MEASURED} for record in records]


def registered_parts(folder):
    diaries = []
    register.callback("diary", lambda label: diaries.append(Diary(label)) or diaries[-1])
    best = {"plain": {"metric": "plain_loss", "mode": "min"}}
    config = language_config(folder, callbacks={"diary": {"label": 7}}, eval={"best": best})
    config["checkpoint"] = {"background": False}
    (folder / "config.json").write_text(json.dumps(config))

    trainer = samestep.api.Trainer(folder / "config.json")
    results = {"initial": without_timings(trainer.evaluate())}
    states = [trainer.fit(stop_at=2), Trainer(config).fit(time_limit_s=3600)]
    states.append(Trainer(Config(**config)).fit(accept_changes=True))
    assert all(isinstance(state, State) for state in states) and isinstance(trainer.config, Config)
    assert len({state.run_id for state in states}) == 1
    exported = OurModel.from_pretrained(trainer.export(folder / "best", best="plain", merge=False))
    return results | {
        "states": [stored.state_of(state) for state in states],
        "counters": [[state.micro_step, state.checkpoints] for state in states],
        "state_keys": dict.fromkeys(stored.state_of(states[0]).keys() & json.loads(json.dumps(states[0].to_dict()))),
        "records": stored.records(folder / "run"),
        "final": without_timings(trainer.evaluate()),
        "saved": trainer.save().name,
        "snapshots": sorted(path.name for path in (folder / "run" / "snapshots").glob("step-*")),
        "calls": [call for diary in diaries for call in diary.calls],
        "saves": [save for diary in diaries for save in diary.saves],
        "gradient_norms": diaries[-1].norms,
        "export": {name: weight.norm().item() for name, weight in exported.named_parameters()},
    }


def plugin_and_records(folder):
    """A part from a module that the config lists, on records that are held in memory."""
    (folder / "plugin.py").write_text('import samestep\nsamestep.register.schedule("half", lambda done: 0.5)\n')
    config = language_config(folder, plugins=[str(folder / "plugin.py")], schedule={"kind": "half"})
    config |= {"data": {"seq_len": 32}, "objective": {}, "train": {"batch_size": 2, "length": 2}}
    records = [sum_as_text({"a": a, "b": 3}) for a in range(12)]
    Trainer(config, train_data=records[:10], eval_data=records[10:]).fit()
    return {"records": stored.records(folder / "run")}


class TwoHeads(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.kind, self.size = torch.nn.Linear(4, 6), torch.nn.Linear(6, 3), torch.nn.Linear(6, 1)

    def forward(self, points):
        hidden = torch.tanh(self.body(points))
        return self.kind(hidden), self.size(hidden)[:, 0]


class Steps(hf.TrainerCallback):
    def __init__(self):
        self.heard = []

    def on_evaluate(self, args, state, control, metrics, **others):
        self.heard.append([state.global_step, state.max_steps, args.learning_rate, metrics["eval_dev_loss"]])


def own_config(folder):
    return {
        "output": str(folder / "run"),
        "train": {"batch_size": 4, "length": "2 epochs"},
        "optimizer": {"lr": 0.05, "eps": 1e-4},
        "layout": {"device": "cpu", "micro_batch_rows": 3},
        "log": {"to": []},
    }


def own_parts(folder):
    def collate(items):
        return {"points": torch.stack([point for point, _ in items]), "kinds": torch.tensor([k for _, k in items])}

    def count(batch):
        return {"kind": len(batch["kinds"]), "size": batch["points"].numel()}

    def loss(model, batch):
        kinds, sizes = model(batch["points"])
        errors = (sizes - batch["points"].norm(dim=1)) ** 2
        return {"kind": F.cross_entropy(kinds, batch["kinds"], reduction="sum"), "size": errors.sum()}

    def metrics(model, batch):
        return {"right": ((model(batch["points"])[0].argmax(1) == batch["kinds"]).sum(), len(batch["kinds"]))}

    model, steps = fill(TwoHeads()), Steps()
    data = {"train_data": stored.Points(10), "eval_data": {"dev": stored.Points(5)}, "collate": collate}
    config = own_config(folder) | {"model": {"freeze": "body.bias"}}
    state = Trainer(config, model=model, **data, loss=loss, count=count, metrics=metrics, callbacks=[steps]).fit()
    return {
        "state": stored.state_of(state),
        "records": stored.records(folder / "run"),
        "heard": steps.heard,
        "weights": {name: weight.norm().item() for name, weight in model.named_parameters()},
        "export": dict.fromkeys(path.name for path in (folder / "run" / "model").glob("*.safetensors")),
    }


def errors(folder):
    def raised(action):
        try:
            action()
        except (InputError, RunError, KeyError) as error:
            return [kind.__name__ for kind in (InputError, RunError, KeyError) if isinstance(error, kind)]

    class Failure(Callback):
        heard = None

        def on_error(self, state, error):
            self.heard = [state.step, type(error).__name__]

    def fit(name, loss, callbacks=()):
        config = own_config(folder / name) | {"train": {"length": 4, "max_skipped_steps": 2}}
        Trainer(config, model=torch.nn.Linear(4, 3), train_data=stored.Points(8), loss=loss, callbacks=callbacks).fit()

    failure = Failure()
    return {
        "unknown_key": raised(lambda: Trainer({"model": {"nmae": "x"}})),
        "built_in_name": raised(lambda: register.objective("dpo", Focal)),
        "divergence": raised(lambda: fit("nan", lambda model, batch: (model(batch[0]).sum() * torch.nan, 1))),
        "own_error": raised(lambda: fit("own", lambda model, batch: {}["absent"], [failure])),
        "heard": failure.heard,
    }


def types_by_hand(folder):
    """As a unit test of an objective does it: a batch and a head that the user has built."""

    class Logits(Head):
        def cross_entropy(self, weights):
            logits = torch.arange(3.0)[:, None] * torch.linspace(-1, 1, 8)
            losses = F.cross_entropy(logits, batch.target_ids, reduction="none")
            return (losses * weights).sum(), losses, logits.argmax(1) == batch.target_ids

    batch = Batch(
        input_ids=torch.tensor([[3, 4, 5, 6, 7, 0]]),
        position_ids=torch.tensor([[0, 1, 2, 0, 1, 0]]),
        attention_mask=torch.ones(1, 6, dtype=torch.bool),
        boundaries=torch.tensor([0, 3, 5, 6], dtype=torch.int32),
        lengths=(3, 2, 1),
        sources=torch.tensor([0, 1, 0]),
        target_positions=torch.tensor([0, 1, 3]),
        target_ids=torch.tensor([4, 5, 7]),
        target_weights=torch.tensor([1.0, 0.5, 2.0]),
        target_documents=torch.tensor([0, 0, 1]),
        fillers=1,
        per_token={"marks": torch.arange(6)[None]},
        per_document={"scores": torch.tensor([0.25, 0.75])},
    )
    places = torch.tensor([[0, 1, 2], [3, 4, 5]])
    part = Part(places, places.numpy(), rank=1, targets=torch.tensor([2]), target_positions=torch.tensor([0]))
    own, doubled = dataclasses.replace(batch, part=part).own(), batch.map(lambda tensor: tensor * 2)
    loss, metrics = Focal()(batch, Logits())
    return {
        "public_names": {name: name in samestep.__all__ for name in PUBLIC},
        "has_version": isinstance(samestep.__version__, str),
        "requests": dataclasses.asdict(Requests(save=True)),
        "state": stored.state_of(State(step=2, total_steps=2)),
        "loss": loss.item(),
        "metrics": {name: [None if each is None else each.item() for each in pair] for name, pair in metrics.items()},
        "own": [own.input_ids.tolist(), own.target_ids.tolist(), own.per_token["marks"].tolist()],
        "doubled": [doubled.input_ids.tolist(), doubled.per_document["scores"].tolist(), doubled.fillers],
    }


def split_context(folder):
    """On two ranks, where a batch has fillers and a part."""
    seen, rank = set(), os.environ["RANK"]
    register.objective("inspecting", lambda: Inspecting(seen))
    (folder / rank).mkdir()
    config = language_config(folder / rank, output=str(folder / "run"), objective={"kind": "inspecting"})
    config["layout"]["context"] = 2
    Trainer(config).fit(stop_at=3)
    return {"seen": dict.fromkeys(sorted(seen), True), "records": stored.records(folder / "run")}


PUBLIC = ["Callback", "Config", "InputError", "Requests", "RunError", "State", "Trainer", "register"]
#: Each section of the program, and the number of its processes.
SECTIONS = {registered_parts: 1, plugin_and_records: 1, own_parts: 1, errors: 1, types_by_hand: 1, split_context: 2}


def _process(section, folder, environment):
    os.environ.update(environment)
    torch.set_num_threads(1)
    results = section(folder)
    if environment.get("RANK", "0") == "0":
        (folder / "results.json").write_text(json.dumps(results, sort_keys=True))


def run(section, folder):
    """A section's results. It has processes of its own, since what it registers cannot be taken back."""
    environments = [{"SAMESTEP_CACHE": str(folder / "cache")} for _ in range(SECTIONS[section])]
    if len(environments) > 1:  # what torchrun would set
        with socket.socket() as listener:
            listener.bind(("127.0.0.1", 0))
            meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(listener.getsockname()[1])}
        for rank, environment in enumerate(environments):
            environment |= meeting | {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(len(environments))}
            environment["GLOO_SOCKET_IFNAME"] = "lo"
    context = multiprocessing.get_context("forkserver")
    processes = [context.Process(target=_process, args=(section, folder, each)) for each in environments]
    try:
        for process in processes:
            process.start()
        for process in processes:
            process.join(300)
            assert process.exitcode == 0, f"{section.__name__} failed or hung"
    finally:
        for process in processes:
            if process.is_alive():
                process.kill()
    return json.loads((folder / "results.json").read_text())


if __name__ == "__main__":
    multiprocessing.set_forkserver_preload(["samestep.api"])
    found = {}
    for section in SECTIONS:
        with tempfile.TemporaryDirectory() as temporary:
            found[section.__name__] = run(section, Path(temporary))
    (stored.HERE / "program.json").write_text(json.dumps(found, indent=1) + "\n")
