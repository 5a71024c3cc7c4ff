"""The README's three answers are what moonpool prints."""

import pytest
import transcripts


@pytest.mark.parametrize("question", ["Why did it run out?", "Will it fit?", "Make it fit"])
def test_answer(question, tmp_path):
    transcripts.check(transcripts.sections("README.md")[question], tmp_path)
