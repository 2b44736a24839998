import json
from typing import Annotated

import typer

from samestep.cli.arguments import Settings, config_from
from samestep.errors import InputError


def command(
    settings: Settings = None,
    dump: Annotated[bool, typer.Option("--dump", help="Print each example's tokens and loss weights.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print only the counts, as JSON.")] = False,
) -> None:
    """Prepare the data and show what would be trained on."""
    if dump and as_json:
        raise InputError("give --dump or --json, not both")
    config = config_from(settings, needs=["data.train"])

    from samestep.console import messages
    from samestep.data import summary
    from samestep.modalities.detect import modality_for
    from samestep.modalities.model_source import with_model_source
    from samestep.modalities.speech import summary as speech_report
    from samestep.modalities.speech.datasets import SpeechDatasets
    from samestep.objectives.registry import needs_of

    with messages():
        modality = modality_for(with_model_source(config, may_resume=False), needs_of(config.objective))
        inputs = modality.datasets
        plan, _, _ = inputs.train, inputs.eval, inputs.test
        report = speech_report if isinstance(inputs, SpeechDatasets) else summary
        if dump:
            for example in report.examples(plan):
                print(json.dumps(example))
        elif as_json:
            print(json.dumps(report.counts(plan)))
        else:
            report.show(plan, inputs.tokenizer)
            if modality.needs.rewards:
                from samestep.trainer.reward_summary import show_rewards

                show_rewards(modality)
