"""What the records of a run say about its rollouts."""

from statistics import fmean, pstdev

from samestep.scoring.function import Answer
from samestep.scoring.records import answer_record, known_mean
from samestep.trainer.rollout_batches import Groups
from samestep.types import Record


def statistics(groups: Groups) -> Record:
    """Over all rollouts, also those that are not trained on."""
    rollouts = [document.rollout for group in groups for document in group]
    fields: Record = {}
    if rollouts[0].scores:
        fields["reward"] = known_mean(rollout.reward for rollout in rollouts)
        fields |= {f"reward/{name}": known_mean(r.scores[name] for r in rollouts) for name in rollouts[0].scores}
        known = ([d.rollout.reward for d in group if d.rollout.reward is not None] for group in groups)
        fields["reward_std"] = known_mean(pstdev(rewards) for rewards in known if len(rewards) > 1)
        fields |= rollouts[0].metrics
    if rollouts[0].messages is not None:
        fields["tool_calls"] = sum(rollout.tool_calls for rollout in rollouts)
        fields["tool_failures"] = sum(rollout.tool_failures for rollout in rollouts)
    return fields | {
        "answer_tokens": fmean(len(rollout.sampler_logprobs) for rollout in rollouts),
        "cut_off": fmean(not rollout.stopped for rollout in rollouts),
        "entropy": known_mean(-logprob for rollout in rollouts for logprob in rollout.sampler_logprobs),
    }


def shown_rollouts(groups: Groups, step: int) -> list[Record]:
    """The best and the worst rollout of one group, which has different rewards if any group has."""
    group = next((group for group in groups if len({d.rollout.reward for d in group}) > 1), groups[0])
    ranked = sorted(group, key=lambda d: (d.rollout.reward is not None, d.rollout.reward or 0))
    return [
        {"kind": "rollout", "step": step}
        | answer_record(Answer.of(document.prompt, document.rollout), document.rollout.notes)
        | {"reward": document.rollout.reward, "scores": dict(document.rollout.scores)}
        for document in dict.fromkeys([ranked[-1], ranked[0]])
    ]
