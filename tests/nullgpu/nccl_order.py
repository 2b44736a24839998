"""Checks that the NCCL calls of a job's ranks match, and that their order cannot deadlock.

The calls are replayed under the strictest reading of NCCL's rules: a call, or a group of calls,
blocks its rank until every peer has made the matching one.
"""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Call:
    """Equal on all ranks that take part in it."""

    communicator: str
    name: str
    elements: int
    dtype: int
    detail: object  # the reduction or the root; for a send and its receive, (sender, receiver)
    participants: int


def read_calls(path, sizes_match=True):
    """One rank's calls, as a list of groups. A call outside a group is a group of one."""
    groups, group, depth = [], Counter(), 0
    for line in Path(path).read_text().splitlines():
        name, *fields = line.split()
        if name in ("group_start", "group_end"):
            depth += 1 if name == "group_start" else -1
        else:
            communicator, (size, rank, elements, dtype, detail) = fields[0], map(int, fields[1:])
            if name not in ("send", "recv"):
                group[Call(communicator, name, elements, dtype, detail, size)] += 1
            elif detail != rank:
                ends = (rank, detail) if name == "send" else (detail, rank)
                group[Call(communicator, "send", elements if sizes_match else 0, dtype, ends, 2)] += 1
        if group and not depth:
            groups.append(group)
            group = Counter()
    return groups


def replay(calls_by_rank):
    """Returns the number of groups, or raises AssertionError with the calls at which the ranks are stuck."""
    queues = [[Counter(group) for group in reversed(groups)] for groups in calls_by_rank]
    total = sum(map(len, queues))
    while any(queues):
        waiting = Counter(call for queue in queues if queue for call in queue[-1])
        ready = Counter(call for call, ranks in waiting.items() if ranks == call.participants)
        stuck = "".join(f"\n  rank {rank}: {list(queue[-1])}" for rank, queue in enumerate(queues) if queue)
        assert ready, f"the ranks would deadlock at{stuck}"
        for queue in filter(None, queues):
            queue[-1] -= ready
            if not queue[-1]:
                queue.pop()
    return total
