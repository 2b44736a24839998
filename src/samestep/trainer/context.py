"""What the loop, the checkpoint manager and the monitors share during one call of `fit`."""

from dataclasses import dataclass

from samestep.callbacks.best import BestRules
from samestep.callbacks.programs import Programs
from samestep.callbacks.stopping import Signals
from samestep.callbacks.watchdog import Watchdog
from samestep.checkpoint.run_folder import RunFolder
from samestep.config import Config
from samestep.distributed import World
from samestep.optim.optimizer import Optimizer
from samestep.trainer.build import Setup
from samestep.trainer.live_config import LiveConfig
from samestep.trainer.resume import Start


@dataclass(frozen=True)
class RunContext:
    config: Config  # as given; `live.config` has the changes from control files
    live: LiveConfig
    world: World
    folder: RunFolder
    start: Start
    setup: Setup
    optimizer: Optimizer
    watchdog: Watchdog
    signals: Signals
    best: BestRules
    programs: Programs
