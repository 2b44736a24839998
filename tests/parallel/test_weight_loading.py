"""The ranks divide the work of drawing or reading the initial weights, and get the same weights as one process."""

import random
from collections import Counter
from contextlib import contextmanager

import pytest
import safetensors
import torch
from safetensors.torch import load_file
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.utils._python_dispatch import TorchDispatchMode

from samestep import InputError
from samestep.config.schema import Model
from samestep.distributed import World, local_part
from samestep.modalities.base_loading import load_base
from samestep.models import pretrained
from samestep.models.architecture import Architecture
from samestep.models.base_weights import base_weights, checksummed
from samestep.parallel import filling

import building
import families
import jobs
import plain

PLACEMENTS = [Replicate(), Shard(0), Shard(-1)]


def check_any_placement(folders):
    world, choose = World.join("cpu"), random.Random(0)
    mesh, filling._MESSAGE_BYTES = world.mesh(a=2, b=2), 1500  # so that a part spans several messages
    for folder in folders:
        for init, with_checksum in (("random", False), ("pretrained", False), ("pretrained", True)):
            spec, checksum = Model(name=folder, init=init), torch.zeros((), dtype=torch.int64)
            architecture = Architecture.load(spec)
            expected, targets = {}, {}
            for name, whole in checksummed(base_weights(architecture, spec, seed=3), checksum):
                placements = choose.choices(PLACEMENTS, k=2) if whole.ndim else [Replicate()] * 2
                if choose.randrange(8) != world.rank:  # as a pipeline leaves some out
                    expected[name] = distribute_tensor(whole, mesh, placements, src_data_rank=None)
                    targets[name] = distribute_tensor(torch.full_like(whole, 7), mesh, placements, src_data_rank=None)
            found = load_base(targets, architecture, spec, 3, world, checksum=with_checksum)
            assert found == with_checksum * checksum
            jobs.assert_identical(*({name: local_part(t) for name, t in each.items()} for each in (targets, expected)))


@pytest.mark.parametrize("names", [("gpt2", "mixtral"), jobs.slow(tuple(families.FAMILIES))], ids=["two", "all"])
def test_every_shard_is_a_slice_of_the_full_tensor(model_of, names):
    jobs.on_ranks(4, check_any_placement, [model_of(name) for name in names])


class CountingDraws(TorchDispatchMode):
    values = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.aten.normal_.default and not args[0].is_meta:
            self.values += args[0].numel()
        return function(*args, **kwargs or {})


def count_reads():
    """Returns a counter of the bytes that are taken from weights files from now on, by key."""
    read = Counter()

    class Slice:
        def __init__(self, stored, key):
            self._slice, self._key = stored.get_slice(key), key
            self.get_shape = self._slice.get_shape

        def __getitem__(self, place):
            read[self._key] += (part := self._slice[place]).nbytes
            return part

    class File:
        def __init__(self, stored):
            self.keys, self.get_slice = stored.keys, lambda key: Slice(stored, key)

    @contextmanager
    def counting(*arguments):
        with safetensors.safe_open(*arguments) as stored:
            yield File(stored)

    pretrained.safe_open = counting
    return read


def bytes_read_to_start(configs):
    found = []
    for config in configs:
        read = count_reads()
        building.setup_of(config)
        found.append(read)
    return found


def values_drawn(folder, ranks):
    spec = Model(name=folder, init="random")
    architecture, world = Architecture.load(spec), World.join("cpu") if ranks > 1 else World(torch.device("cpu"))
    with CountingDraws() as draws:
        load_base({}, architecture, spec, 0, world, checksum=False)
    return draws.values


def test_each_random_value_is_drawn_by_one_rank(model_of):
    alone, each = values_drawn(model_of("deep"), 1), jobs.on_ranks(4, values_drawn, model_of("deep"), 4)
    assert sum(each) == alone > 50_000
    assert max(each) < 0.3 * alone


def test_each_stored_byte_is_read_by_one_rank(setup, model_of):
    documents = plain.documents([21, 9, 14])
    cases = {
        "deep": {"layout__shard": 2},
        "deep_moe": {"layout__expert": 2, "layout__shard": 2},  # whose experts transformers has to stack
        "llama": {"layout__shard": 2, "model__lora": {"rank": 2}},  # which takes a checksum of the base
    }
    configs = [setup(documents, family, family, **settings) for family, settings in cases.items()]
    for family, reads in zip(cases, zip(*jobs.on_ranks(2, bytes_read_to_start, configs), strict=True), strict=True):
        stored = {key: tensor.nbytes for key, tensor in load_file(f"{model_of(family)}/model.safetensors").items()}
        assert sum(reads, Counter()) == stored, family
        assert max(read.total() for read in reads) < 0.6 * sum(stored.values()), family


def fail_on_one_rank():
    def make():
        raise InputError("this block cannot be made")

    with pytest.raises(InputError, match="this block cannot be made"):
        filling.fill_together({}, [filling.LoadTask(2, dict), filling.LoadTask(1, make)], World.join("cpu"))


def test_the_error_of_one_ranks_task_is_raised_on_all():
    jobs.on_ranks(2, fail_on_one_rank)
