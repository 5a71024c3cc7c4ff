"""The table of published figures is well formed, and errors are scored as arithmetic says. No job runs."""

import ast
import sys
import unittest
from pathlib import Path

import score
from published import MEASURES, PACKAGES, ROWS, Row, Source

HERE = Path(__file__).resolve().parent


def row(name: str, mib: float = 1000.0, measure: str = "allocated", gap: str = "") -> Row:
    return Row(name, mib, Source("owner/name", "0" * 12, "peaks.csv", "t4", measure, gap=gap), "layers.head", {})


class Published(unittest.TestCase):
    def test_each_row_has_its_own_name_a_figure_and_a_source(self) -> None:
        self.assertEqual(len({each.name for each in ROWS}), len(ROWS))
        for each in ROWS:
            self.assertRegex(each.source.url, r"^https://github.com/[\w-]+/[\w-]+/(blob|commit)/[0-9a-f]{12}\b")
            self.assertGreater(each.mib, 0)
            self.assertIn(each.source.measure, MEASURES)
            self.assertIn(each.source.packages, ["", *PACKAGES])

    def test_each_row_gives_its_job_the_settings_that_it_takes(self) -> None:
        for each in ROWS:
            module, name = each.job.split(".")
            body = ast.parse((HERE / "jobs" / f"{module}.py").read_text()).body
            (arguments,) = (node.args for node in body if isinstance(node, ast.FunctionDef) and node.name == name)
            taken = [argument.arg for argument in arguments.args[1:]]
            needed = taken[: len(taken) - len(arguments.defaults)]
            self.assertTrue(set(needed) <= set(each.settings) <= set(taken), each.name)

    def test_each_row_counts_in_one_line_of_the_summary(self) -> None:
        lines = score.summary(ROWS, {"tool": {}})[1:]
        self.assertEqual(sum(int(line[2].removeprefix("0 of ")) for line in lines), len(ROWS))


class Scoring(unittest.TestCase):
    def test_errors_are_relative_to_the_published_figure_and_ranked_by_size(self) -> None:
        rows = [row("a", 200.0), row("b", 400.0), row("c"), row("d"), row("e")]
        figures: score.Figures = {"a": 202.0, "b": 360.0, "c": 1050.0, "d": 1000.0, "e": "it failed"}
        # The errors are +1%, -10%, +5% and 0, so the median size lies between 1% and 5%.
        self.assertEqual(score.summary(rows, {"tool": figures})[1][2:], ["4 of 5", "3.00%", "-10.00%", "b"])
        self.assertEqual(
            [line[-2:] for line in score.details(rows[1::3], {"tool": figures, "other": {}})[1:]],
            [["-10.00%", "not run"], ["cannot run", "not run"]],
        )

    def test_the_target_is_a_median_of_half_a_per_cent_and_a_worst_of_three(self) -> None:
        def failures(*figures: float) -> list[str]:
            return score.failures([row(name) for name in "abc"], dict(zip("abc", figures, strict=True)))

        self.assertEqual(failures(1000.0, 1004.9, 970.1), [])
        self.assertEqual(failures(1000.0, 1000.0, 969.0), ["c is off by -3.10%, over 3%"])
        self.assertEqual(failures(1000.0, 994.0, 1010.0), ["The median error is 0.60%, over 0.5%"])

    def test_a_row_with_a_gap_may_miss_but_must_run(self) -> None:
        rows = [row("open", gap="The card is not given."), row("cache", measure="reserved")]
        self.assertEqual(score.failures(rows, {"open": 500.0, "cache": 500.0}), [])
        self.assertEqual(
            score.failures(rows, {"open": "it failed"}),
            ["open has no figure: it failed", "cache has no figure: not run"],
        )


if __name__ == "__main__":
    unittest.main(testRunner=unittest.TextTestRunner(sys.stdout, verbosity=2))
