"""What `samestep data` prints about the rewards and the tools."""

import logging
from itertools import islice

import torch

from samestep.distributed import World
from samestep.modalities.base import Modality
from samestep.scoring.records import known_mean
from samestep.scoring.trial import try_scorers
from samestep.trainer.rollouts import load_rewards
from samestep.trainer.tool_use import check_tools

log = logging.getLogger(__name__)

_PROMPTS, _PROMPTS_FOR_MODELS = 256, 8  # of each source


def show_rewards(modality: Modality) -> None:
    """Raises what a scorer raises, and warns of one that tells no answers apart."""
    world, datasets = World(torch.device("cpu")), modality.datasets
    check_tools(modality, world)
    scorers = load_rewards(modality, world, training=False)
    limit = _PROMPTS_FOR_MODELS if any(spec.model for spec in scorers.specs.values()) else _PROMPTS
    tokenizer, needs = datasets.encoder.tokenizer, modality.needs

    def encode(text: str) -> list[int]:
        """A sample has at least its stop token."""
        stop = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        return tokenizer(text, add_special_tokens=False, verbose=False).input_ids + stop

    for source in datasets.train.sources:
        prompts = [modality.prompt_of(document) for document in islice(source.rows.examples(), limit)]
        trials = try_scorers(scorers, prompts, encode, needs.samples, modality.config.train.batch_size, world)
        references = f"of which {len(trials[0].right):,} have a reference"
        print(f"Mean rewards on the first {len(prompts):,} prompts of {source.name}, {references}")
        print(f"  {'':<28}{'references':>14}{'wrong answers':>16}{'None':>8}")
        for trial in trials:
            values = [*trial.right, *trial.wrong]
            right, wrong = ("n/a" if m is None else f"{m:.4g}" for m in map(known_mean, (trial.right, trial.wrong)))
            print(f"  {trial.name:<28}{right:>14}{wrong:>16}{values.count(None) / len(values):>8.0%}")
        for trial in (trial for trial in trials if trial.problem):
            log.warning(f"The reward {trial.name} {trial.problem}")
