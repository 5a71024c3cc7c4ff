"""Each recipe prints what its page shows."""

import pytest
import transcripts

RECIPES = transcripts.sections("docs/recipes.md")


@pytest.mark.parametrize("name", ["A leak", "A long batch", "A server", "Two jobs on one card", "RL on one card"])
def test_recipe(name, tmp_path):
    assert len(RECIPES) == 5
    transcripts.check(RECIPES[name], tmp_path)
