import json

from samestep.cli.arguments import Processes, Settings, config_from
from samestep.cli.launch import as_rank


def command(settings: Settings = None, nproc: Processes = None) -> None:
    """Evaluate the run's newest checkpoint, or the initial model."""
    config = config_from(settings, needs=["model.name", "data.eval"])
    with as_rank(config, nproc):
        from samestep.distributed import rank_and_world_size
        from samestep.trainer.trainer import Trainer

        records = Trainer(config).evaluate()
        if rank_and_world_size()[0] == 0:
            print("\n".join(map(json.dumps, records)))
