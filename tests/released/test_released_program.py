"""A program that was written against a release still runs, and gives what that release gave."""

import json

import pytest

from released import program, stored


@pytest.mark.parametrize("section", program.SECTIONS, ids=lambda section: section.__name__)
def test_the_program_gives_the_results_of_the_release(section, tmp_path):
    expected = json.loads((stored.HERE / "program.json").read_text())[section.__name__]
    assert stored.differences(program.run(section, tmp_path), expected) == []
