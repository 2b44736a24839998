import json
from typing import Annotated

import typer

from samestep.cli.arguments import Settings, config_from
from samestep.errors import InputError


def command(
    settings: Settings = None,
    *,
    gpus: Annotated[int, typer.Option(min=1, max=1 << 17, metavar="N", help="Devices in the job.")],
    gpu: Annotated[str, typer.Option(metavar="TYPE", help="Such as h100, h200, b200, a100, l40s or cpu.")] = "h100",
    node_size: Annotated[int, typer.Option(min=1, metavar="N", help="Devices in one machine.")] = 8,
    memory_gib: Annotated[float | None, typer.Option(metavar="X", help="Memory per device.")] = None,
    link_gb_per_s: Annotated[float | None, typer.Option(metavar="X", help="Intra-node bandwidth per GPU.")] = None,
    network_gb_per_s: Annotated[float | None, typer.Option(metavar="X", help="Inter-node bandwidth per GPU.")] = None,
    top: Annotated[int, typer.Option(min=1, metavar="N", help="Layouts to show.")] = 5,
    as_json: Annotated[bool, typer.Option("--json", help="Print every layout that fits, as JSON.")] = False,
) -> None:
    """Rank the layouts by predicted memory and speed, without a GPU, the weights or the data."""
    config = config_from(settings, needs=["model.name"])

    from samestep.planner.cluster import Cluster

    overrides = {"memory_gib": memory_gib, "link_gb_per_s": link_gb_per_s, "network_gb_per_s": network_gb_per_s}
    cluster = Cluster.named(gpu, gpus, node_size, **overrides)

    from samestep.console import messages
    from samestep.planner.report import Plan

    with messages():
        plan = Plan.of(config, cluster)
    if as_json:
        print(json.dumps(plan.records(), indent=2))
    if plan.problem:
        raise InputError(plan.problem)
    if not as_json:
        print(plan.text(top))
