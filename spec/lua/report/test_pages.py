"""The plots and flame graphs, driven in headless Chromium. python_spec.lua runs each of these."""

import json
import os
import re
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

from browser import chromium
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.support.select import Select
from selenium.webdriver.support.wait import WebDriverWait

MIB = 1 << 20
NASTY = "</script><img src=x onerror=alert(1)>]]>&\"'{{data}}<!--\x00\u2028é"
MOONPOOL = Path(os.environ.get("MOONPOOL_BUILD", "build"), "bin/moonpool")
REPORT, WHY = Path("lua/moonpool/report"), Path("lua/moonpool/why")
POSITION = re.compile(r"\b(below|above|beneath|underneath|(the|on) (top|bottom|left|right))\b", re.IGNORECASE)
OLD, NEW = ([{"filename": "/p/job.py", "line": 1, "name": name}] for name in ("weights", NASTY))
OLD.insert(0, {"filename": "/v/site-packages/torch/init.py", "line": 5, "name": "uniform"})


def entry(action, at_mib, mib, frames=(), time_us=0):
    return {
        "action": action,
        "addr": at_mib * MIB,
        "size": mib * MIB,
        "stream": 0,
        "frames": frames,
        "time_us": time_us,
    }


# Device 0 holds 40 MiB throughout, and 50 more from event 1 until event 4. Device 1 holds 2 MiB.
BLOCKS = [{"size": 40 * MIB, "state": "active_allocated", "frames": OLD}, {"size": 60 * MIB, "state": "inactive"}]
TREE = {
    "segments": [
        {"device": 0, "address": 0, "blocks": BLOCKS},
        {"device": 1, "address": 1 << 40, "blocks": [{"size": 2 * MIB, "state": "active_allocated"}]},
    ],
    "device_traces": [
        [
            entry("alloc", 40, 50, NEW),
            {"action": "oom", "size": 20 * MIB, "device_free": 0, "time_us": 10},
            entry("free_requested", 40, 50, time_us=20),
            entry("free_completed", 40, 50, time_us=30),
        ]
    ],
    "external_annotations": [{"stage": "END", "name": "Optimizer.step", "device": 0, "time_us": 5}],
    "moonpool": {"format": 1, "devices": [], "run": {"run_name": NASTY}},
}


class Pages(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.folder = Path(cls.enterClassContext(tempfile.TemporaryDirectory()))
        (cls.folder / "job.json").write_text(json.dumps(TREE))
        subprocess.run([MOONPOOL, "report", cls.folder / "job.json", "-o", cls.folder], check=True, capture_output=True)
        cls.browser = cls.enterClassContext(chromium())

    def tearDown(self):
        self.assertEqual([line for line in self.browser.get_log("browser") if line["level"] == "SEVERE"], [])
        self.assertEqual(self.browser.execute_script("return performance.getEntriesByType('resource').length"), 0)
        self.assertEqual(self.browser.find_elements("css selector", "img"), [])

    def open(self, name):
        self.browser.get((self.folder / f"job_{name}").as_uri())

    def find(self, selector):
        return self.browser.find_element("css selector", selector)

    def text(self, selector):
        return self.find(selector).get_property("textContent")

    def point(self, across, down):
        """Actions that begin at a share of the canvas's width and height."""
        box = self.find("canvas").rect
        x, y = (across - 0.5) * box["width"], (down - 0.5) * box["height"]
        return ActionChains(self.browser, duration=0).move_to_element_with_offset(self.find("canvas"), int(x), int(y))

    def view(self):
        return json.loads(self.find("canvas").get_attribute("data-view"))

    def test_the_diagnosis_is_on_top_and_names_stay_text(self):
        for name in "trace_plot.html", "segment_plot.html":
            self.open(name)
            self.assertIn("asking for 20 MiB", self.text("#headline"))
            self.assertIn("needs at least 10 MiB more", self.text("#verdict"))
            for selector in "#name", "#sites", "title":
                self.assertIn(NASTY.replace("\x00\u2028", "??"), self.text(selector))

    def test_a_narrow_window_gives_the_plot_its_whole_width(self):
        self.addCleanup(self.browser.set_window_size, **self.browser.get_window_size())
        self.browser.set_window_size(600, 900)
        for name in "trace_plot.html", "segment_plot.html":
            self.open(name)
            plot, panel = self.find("#plot").rect, self.find("aside").rect
            self.assertGreater(plot["width"], 560)
            self.assertGreaterEqual(panel["y"], plot["y"] + plot["height"] - 1)

    def test_the_plot_follows_its_box_though_the_window_keeps_its_size(self):
        for name in "trace_plot.html", "segment_plot.html":
            self.open(name)
            before = self.find("canvas").rect["width"]
            self.browser.execute_script("document.querySelector('aside').remove()")
            WebDriverWait(self.browser, 30).until(lambda _, was=before: self.find("canvas").rect["width"] > was + 300)
            self.assertEqual(self.find("canvas").rect["width"], self.find("#plot").get_property("clientWidth"))

    def test_no_words_depend_on_where_things_stand(self):
        for name in "trace_plot.html", "segment_plot.html", "segment_flamegraph.svg", "memory_flamegraph.svg":
            self.open(name)
            shown = self.text("#detail") if name.endswith(".svg") else self.find("body").text
            self.assertRegex(shown, "zoom out|WHAT TO DO")
            self.assertNotRegex(shown, POSITION)

    def test_nor_do_those_that_other_snapshots_would_show(self):
        sources = [*REPORT.glob("assets/*.js"), REPORT / "why.lua", *WHY.rglob("*.lua")]
        for source in sources:
            for literal in re.findall(r'"[^"\n]*"|`[^`\n]*`', source.read_text()):
                if " " in literal and "px" not in literal:
                    self.assertNotRegex(literal, POSITION, source.name)

    def test_the_trace_plot_shows_a_stack_on_hover_and_keeps_it_on_a_click(self):
        self.open("trace_plot.html")
        self.point(0.4, 0.5).perform()
        self.assertIn("A block of 50 MiB", self.text("#block"))
        self.assertIn("event 1 of 4, 0.000 s: 90 MiB in use, 100 MiB reserved", self.text("#status"))
        self.point(0.4, 0.9).click().perform()
        self.point(0.4, 0.5).perform()
        self.assertRegex(self.text("#block"), "40 MiB.*job.py:1 weights.*1 frame in torch")

    def test_both_plots_show_what_is_in_host_memory(self):
        own = {"device": 0, "capacity": 80 * MIB, "dropped_events": 0}
        own["marks"] = [{"at": 0, "kind": "on_host", "value": 10 * MIB}]
        (self.folder / "spilt.json").write_text(json.dumps({**TREE, "moonpool": {"format": 1, "devices": [own]}}))
        subprocess.run([MOONPOOL.resolve(), "report", "spilt.json"], cwd=self.folder, check=True, capture_output=True)
        for name in "segment_plot.html", "trace_plot.html":
            self.browser.get((self.folder / f"spilt_{name}").as_uri())
            has_purple = self.browser.execute_script(
                "const c = document.querySelector('canvas');"
                "const { data } = c.getContext('2d').getImageData(0, 0, c.width, c.height);"
                "return new Uint32Array(data.buffer).includes(0xffa8216b)"
            )
            self.assertTrue(has_purple, name)
        self.point(0.4, 0.5).perform()
        self.assertIn("A block of 50 MiB, 10 MiB of it in host memory", self.text("#block"))
        self.assertIn("90 MiB in use, 10 MiB in host memory", self.text("#status"))

    def test_the_trace_plot_marks_the_oom_and_the_step(self):
        self.open("trace_plot.html")
        row = self.browser.execute_script(
            "const c = document.querySelector('canvas');"
            "return [...c.getContext('2d').getImageData(84, 19, c.width - 100, 1).data]"
        )
        inked = [(x / (len(row) / 4), row[4 * x]) for x in range(len(row) // 4) if row[4 * x + 3]]
        self.assertEqual({(round(5 * share), red > 150) for share, red in inked}, {(1, False), (2, True)})

    def test_the_trace_plot_zooms_and_resets(self):
        self.open("trace_plot.html")
        whole = self.view()
        self.point(0.3, 0.3).click_and_hold().move_by_offset(300, 200).release().perform()
        for name, sign in ("x0", 1), ("x1", -1), ("y0", 1), ("y1", -1):
            self.assertGreater(sign * self.view()[name], sign * whole[name])
        self.find("#reset").click()
        self.assertEqual(self.view(), whole)

    def test_search_finds_folded_frames_and_greys_the_rest(self):
        self.open("trace_plot.html")
        self.find("#search").send_keys("UNIFORM")
        self.assertIn("40 MiB in 1 matching block", self.text("#status"))
        script = (
            "const c = document.querySelector('canvas');"
            "return [...c.getContext('2d').getImageData(c.width * 0.35, c.height * arguments[0], 1, 1).data]"
        )
        found, other = (self.browser.execute_script(script, down)[:3] for down in (0.9, 0.5))
        self.assertGreater(max(found) - min(found), 50)
        self.assertLess(max(other) - min(other), 20)

    def test_the_segment_plot_goes_to_any_moment_and_device(self):
        self.open("segment_plot.html")
        self.assertIn("event 2 of 4", self.text("#status"))
        self.point(0.5, 0.06).perform()
        self.assertIn("A block of 40 MiB", self.text("#block"))
        self.find("#moment").send_keys(Keys.LEFT, Keys.LEFT)
        self.assertRegex(self.text("#status"), "event 0 of 4.*40 MiB in use")
        self.find("#peak").click()
        self.assertRegex(self.text("#status"), "event 1 of 4.*90 MiB in use")
        Select(self.find("#device")).select_by_value("1")
        self.assertIn("2 MiB in use, 2 MiB reserved", self.text("#status"))

    def test_flame_graphs_hover_and_zoom(self):
        for name in "segment_flamegraph.svg", "memory_flamegraph.svg":
            self.open(name)
            self.assertIn("</script><img", self.text("#title"))
            weights, nasty = self.find('[data-name^="job.py:1 weights"] rect'), self.find('[data-name*="img"] rect')
            self.assertAlmostEqual(float(weights.get_attribute("width")), 1176 * 40 / 102, 1)
            weights.click()
            self.assertEqual(self.text("#detail"), "job.py:1 weights: 40 MiB, 39.2%")
            self.assertEqual((float(weights.get_attribute("width")), nasty.is_displayed()), (1176, False))
            self.find('[data-name^="reserved"] rect').click()
            self.assertTrue(nasty.is_displayed())


if __name__ == "__main__":
    unittest.main(testRunner=unittest.TextTestRunner(sys.stdout, verbosity=2))
