"""What may differ between a page and the output that it shows."""

import pytest
from transcripts import check_passage

SHOWN = "device 0: server.py:14 has grown by 200.00 MiB in 2.5 s, to 240.00 MiB in 120 blocks, of 1,000 MiB in step 4"


@pytest.mark.parametrize(("old", "new"), [("2.5", "11"), ("200.00", "90.00"), ("120", "7"), ("1,000", "990")])
def test_what_depends_on_time_may_move_and_a_size_may_be_near(old, new):
    assert check_passage(SHOWN, f"before {SHOWN.replace(old, new)} after") == " after"


@pytest.mark.parametrize(("old", "new"), [("e 0", "e 1"), (":14", ":15"), ("1,000", "900"), ("p 4", "p 41")])
def test_no_other_number_may_though_the_passage_has_a_time(old, new):
    with pytest.raises(AssertionError):
        check_passage(SHOWN, SHOWN.replace(old, new))
