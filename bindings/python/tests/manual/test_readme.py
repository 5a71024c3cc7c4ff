"""The README's answers are what moonpool prints."""

import pytest
import transcripts

SLOW = [pytest.param(question, marks=pytest.mark.slow) for question in ("Will it fit?", "Will all of it fit?")]


@pytest.mark.parametrize("question", ["Why did it run out?", "Make it fit", *SLOW])
def test_answer(question, tmp_path):
    transcripts.check(transcripts.sections("README.md")[question], tmp_path)
