"""The `objective` section, whose keys depend on its kind."""

import json

import pytest

from samestep import register
from samestep.config import Config
from samestep.config.load import load_config
from samestep.config.recipe import recipe
from samestep.config.registry import REGISTERED
from samestep.config.schema.objective import _KINDS, DEFAULTS, RESERVED_KINDS, keys_of
from samestep.errors import InputError
from samestep.objectives import registry
from samestep.trainer.optimization import default_lr_reason
from samestep.types import Needs, Objective

FIRST_STORED = {
    "average": "token",
    "normalize": "sum",
    "beta": 0.1,
    "rejected_beta": None,
    "positive_penalty": 0.0,
    "sft_weight": 0.0,
}
NEWER_KEYS = sorted(DEFAULTS.keys() - {"kind", *FIRST_STORED})


@pytest.fixture(autouse=True)
def no_plugins(monkeypatch):
    monkeypatch.setitem(REGISTERED, "objective", {})


class Mine(Objective):
    needs = Needs(lr_scale=3.0)

    def __init__(self, **options):
        self.options = options


@pytest.mark.parametrize("kind", RESERVED_KINDS)
def test_a_stored_section_with_the_keys_of_all_kinds_has_the_same_recipe(kind):
    stored, new = (load_config({"objective": {"kind": kind, **keys}}) for keys in (FIRST_STORED, {}))
    assert recipe(stored) == recipe(new)
    assert list(stored.model_dump()["objective"]) == ["kind", *keys_of(kind)]
    assert stored.objective.model_dump(exclude_defaults=True) == ({} if kind == "lm" else {"kind": kind})


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", ["mine", *(kind for kind in _KINDS if kind not in RESERVED_KINDS)])
def test_a_registered_objective_keeps_its_name_and_options_when_they_become_built_in(kind):
    options = dict.fromkeys([*NEWER_KEYS, "beta", "other"], "text")
    register.objective(kind, Mine, options=options)
    config = load_config({"objective": FIRST_STORED | {"kind": kind, "beta": "given"}})
    assert registry.for_training(config.objective).options == options | {"beta": "given"}
    assert registry.needs_of(config.objective) == Mine.needs
    assert Config.model_validate(json.loads(config.model_dump_json())) == config


def test_a_registered_option_at_a_newer_keys_default_stays_in_the_fingerprint_of_evaluations():
    options = {key: DEFAULTS[key] for key in NEWER_KEYS}
    register.objective("mine", Mine, options=options | {"beta": 0.1})
    settings = load_config({"objective": {"kind": "mine"}}).objective
    assert settings.model_dump(exclude_defaults=True) == {"kind": "mine", **options}


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"beta": 0.2}, "objective: beta is for the kind dpo.*, and this is lm"),
        ({"kind": "grpo", "beta": 0.1}, "did you mean objective.kl_weight"),
        ({"kind": "grpo", "temperature": 0.7}, "did you mean sampling.temperature"),
        ({"kind": "dpo", "beta": 0}, "objective.beta = 0: should be greater than 0"),
        ({"kind": "dpo", "bata": 1}, "objective.bata = 1: unknown key; did you mean objective.beta"),
        ({"kind": "dop", "beta": 0.2}, "objective.kind = 'dop': should be .*did you mean dpo"),
        ("dpo", "should be a section of keys"),
    ],
)
def test_a_wrong_key_is_named(section, message):
    with pytest.raises(InputError, match=message):
        load_config({"objective": section})


def test_a_loss_that_is_given_as_a_kind_is_pointed_to_dpo_and_named_for_its_learning_rate():
    with pytest.raises(InputError, match=r"set objective\.kind=dpo objective\.loss=orpo"):
        load_config({"objective": {"kind": "orpo"}})
    config = load_config({"objective": {"kind": "dpo", "loss": "orpo"}})
    assert default_lr_reason(config, None).endswith("times 0.4 for objective.loss = orpo")
