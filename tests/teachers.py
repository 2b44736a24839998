"""Tiny teachers, and distillation in plain PyTorch. It shares no code with samestep."""

import copy

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

import families


def make(family, vocabulary=families.VOCABULARY, seed=1):
    """A model of `family` that is wider than any student, with weights of its own."""
    config = copy.deepcopy(families.config_of(family))
    config.hidden_size, config.vocab_size = 64, vocabulary
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(type(config).from_dict(config.to_dict()))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.1)
    return model


def divergences(logits, teacher_logits, divergence="forward", temperature=1.0):
    shared = min(logits.shape[1], teacher_logits.shape[1])
    student, teacher = (F.log_softmax(each[:, :shared].double() / temperature, 1) for each in (logits, teacher_logits))

    def kl(first, second):
        return F.kl_div(second, first, reduction="none", log_target=True).sum(dim=1)

    middle = ((student.exp() + teacher.exp()) / 2).log()
    jsd = (kl(student, middle) + kl(teacher, middle)) / 2
    return {"forward": kl(teacher, student), "reverse": kl(student, teacher), "jsd": jsd}[divergence]


def metrics_of(model, teacher, records, lm_share=0.0, average="token", **options):
    """Each document runs alone, through both models."""
    sums, counts, hits = [], [], []
    for record in records:
        ids, weights = torch.tensor(record["input_ids"]), torch.tensor(record["weights"][1:])
        logits, taught = (each(input_ids=ids[None], use_cache=False).logits[0, :-1] for each in (model, teacher.eval()))
        terms = divergences(logits, taught.detach(), **options), F.cross_entropy(logits, ids[1:], reduction="none")
        sums.append((torch.stack(terms) * weights).sum(dim=1))
        counts.append(weights.sum())
        hits.append((logits.argmax(-1) == ids[1:])[weights > 0])
    sums, counts = torch.stack(sums), torch.stack(counts)
    divergence, lm_loss = sums.sum(0) / counts.sum() if average == "token" else (sums / counts[:, None]).mean(0)
    loss = (1 - lm_share) * divergence + lm_share * lm_loss
    return {"loss": loss, "divergence": divergence, "lm_loss": lm_loss, "accuracy": torch.cat(hits).double().mean()}
