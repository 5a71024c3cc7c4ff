"""The README's answers are what moonpool prints."""

import pytest
import transcripts

MANY_RANKS = pytest.param("Will all of it fit?", marks=pytest.mark.slow)


@pytest.mark.parametrize("question", ["Why did it run out?", "Will it fit?", MANY_RANKS, "Make it fit"])
def test_answer(question, tmp_path):
    transcripts.check(transcripts.sections("README.md")[question], tmp_path)
