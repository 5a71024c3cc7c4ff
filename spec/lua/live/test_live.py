"""The REPL, top and reload against a job in another process, through a real terminal. python_spec.lua runs these."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

import pexpect

MIB = 1 << 20
BUILD = Path(os.environ.get("MOONPOOL_BUILD", "build")).resolve()
MOONPOOL = str(BUILD / "bin/moonpool")
PROMPT, UP = "moonpool> ", "\x1b[A"


class Live(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.env = {"MOONPOOL_SOCKETS": f"{self.folder}/sockets", "HOME": str(self.folder), "TERM": "xterm"}
        self.job = self.start_job()
        self.pid = str(self.job.pid)

    def start_job(self, **variables):
        env = {**self.env, "MOONPOOL_RUN_NAME": "spec", **variables}
        job = subprocess.Popen([BUILD / "spec/live_job", "run"], env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.enterContext(job).stdout.readline()
        return job

    def stop(self, job):
        job.send_signal(signal.SIGSTOP)
        self.addCleanup(job.send_signal, signal.SIGCONT)
        os.waitpid(job.pid, os.WUNTRACED)

    def command(self, *words, status=0, **more):
        result = subprocess.run(
            [MOONPOOL, *words], env=self.env, cwd=self.folder, capture_output=True, text=True, **more
        )
        self.assertEqual(result.returncode, status, result.stderr)
        return result.stderr if status else result.stdout

    def spawn(self, *words, width=200):
        terminal = pexpect.spawn(
            MOONPOOL, list(words), env=self.env, cwd=self.folder, encoding="utf-8", dimensions=(50, width)
        )
        terminal.delaybeforesend = None
        self.addCleanup(terminal.close, force=True)
        return terminal

    def open_repl(self):
        self.terminal = self.spawn("repl", self.pid)
        self.await_prompt()

    def await_prompt(self, prompt=PROMPT):
        self.terminal.expect_exact(prompt)
        self.terminal.waitnoecho()  # The editor has the terminal.
        return self.terminal.before.replace("\r", "")

    def enter(self, line, prompt=PROMPT):
        """What it prints, without the echo."""
        self.terminal.sendline(line)
        return self.await_prompt(prompt).split("\n", 1)[1].strip()

    def test_the_repl_finds_a_leak_in_a_job_that_is_allocating(self):
        self.open_repl()
        top = self.enter('snap:blocks():where{ state = "live" }:by_site():top(1)')
        self.assertRegex(top, r"size +count +site\n100 MiB +1 +train.py:7 load_weights")
        self.enter('watch("nil", 0.2, 2)')
        self.assertRegex(self.enter('diff():where{ site = "keep_loss" }'), r"\n *[\d.]+ KiB +\d+ .*keep_loss")

    def test_every_example_of_help_works(self):
        self.open_repl()
        examples = re.findall(r"^  (\S.*?)(?: +--.*)?$", self.enter("help()"), re.MULTILINE)
        self.assertGreater(len(examples), 15)
        for example in examples:
            self.assertNotIn("moonpool:", self.enter(example), example)
        self.assertIn('"cause": "none"', self.command("why", "now.pickle", "--json"))
        self.assertEqual(len(list(self.folder.glob(f"plots/pid{self.pid}_*"))), 4)

    def test_the_repl_trims_and_limits_the_job(self):
        self.open_repl()
        self.assertRegex(self.enter("trim()"), r"has 1[0-2]\d MiB reserved, and no limit")  # 100 live, and a page
        self.assertIn("a limit of 512 MiB", self.enter('limit("512MiB", 0)'))
        self.assertIn("has not used that device", self.enter("limit(GiB, 3)"))
        self.assertIn("no limit", self.enter("limit(math.huge)"))

    def test_the_repl_puts_a_region_to_sleep_and_wakes_it(self):
        self.pid = str(self.start_job(REGION="engine").pid)
        self.open_repl()
        self.assertEqual(self.enter('sleep("engine")'), "Device 0 has 60 MiB asleep.")
        self.assertIn("60 MiB", self.enter('refresh():blocks():where{ region = "engine", asleep = true }'))
        self.assertRegex(self.command("top", "--once"), r"on host +asleep(.|\n)* 0 B +60 MiB ")
        self.assertEqual(self.enter('wake("engine")'), "Device 0 has 0 B asleep.")
        self.assertEqual(self.enter('sleep("engine", false)'), "Device 0 has 60 MiB asleep.")
        self.assertIn('no region is named "typo"', self.enter('wake("typo")'))

    def test_the_repl_takes_several_lines_and_remembers_them(self):
        self.open_repl()
        self.enter("local function twice(x)", "... ")
        self.enter("return 2 * x end")
        self.assertEqual(self.enter("twice(21 * MiB)"), "44040192 (42 MiB)")
        self.enter("6 *", "... ")
        self.assertEqual(self.enter("7"), "42")
        self.enter("'from before'")
        self.terminal.sendeof()
        self.terminal.expect(pexpect.EOF)
        self.assertEqual(self.terminal.wait(), 0)
        self.open_repl()
        self.assertEqual(self.enter(UP), "from before")

    def test_tab_completes_names_methods_and_fields(self):
        self.open_repl()
        self.assertEqual(self.enter("sna\t:bl\t():wh\t{ req\t = '100MiB' }[1].sit\t"), "train.py:7 load_weights")
        self.terminal.send("snap:p\t")
        self.terminal.expect_exact("peak pinned pools")

    def test_an_error_or_ctrl_c_returns_to_the_prompt(self):
        self.open_repl()
        self.assertIn('did you mean "snap"', self.enter("snpa"))
        self.assertIn('did you mean "state"', self.enter("snap:blocks():where{ stat = 1 }"))
        self.assertIn("stack overflow", self.enter("(function() local function f() return 1 + f() end f() end)()"))
        for endless in (
            "while true do end",
            "while true do pcall(function() while true do end end) end",
            "load('for i = 1, 1e18 do end')()",
            "snap:blocks():where(function() repeat until false end)",
            "watch('1', 100)",
        ):
            self.terminal.sendline(f"print(111 * 2) io.stdout:flush() {endless}")
            self.terminal.expect_exact("222")
            self.terminal.expect([pexpect.TIMEOUT], timeout=0.1)
            self.terminal.sendintr()
            self.assertIn("interrupted", self.await_prompt(), endless)
        self.enter("if true then", "... ")
        self.terminal.send("half a line")
        self.terminal.expect_exact("a line")
        self.terminal.expect([pexpect.TIMEOUT], timeout=0.1)
        self.terminal.sendintr()
        self.await_prompt()
        self.assertEqual(self.enter("1 + 1"), "2")

    def test_the_repl_works_and_ends_without_libedit(self):
        for name in "libedit.so.2", "libedit.so.0":
            (self.folder / name).write_text("no library")
        self.env["LD_LIBRARY_PATH"] = str(self.folder)
        terminal = self.spawn("repl", self.pid)
        terminal.expect_exact("libedit is not installed")
        terminal.sendline("6 * 7000")
        terminal.expect_exact("42000")
        terminal.sendeof()
        terminal.expect(pexpect.EOF)
        self.assertEqual(terminal.wait(), 0)

    def test_a_change_whose_client_gave_up_is_not_made_later(self):
        self.stop(self.job)
        self.assertIn("it is stopped", self.command("reload", self.pid, "pytorch", status=2))
        with socket.socket(socket.AF_UNIX) as client:
            client.connect(f"{self.folder}/sockets/{self.pid}.sock")
            client.sendall(b"moonpool 2 limit 11\n536870912\0\0")
        self.job.send_signal(signal.SIGCONT)
        self.assertIn("now runs default", self.command("reload", self.pid))
        self.assertIn("no limit", self.command("repl", self.pid, "-e", "trim()"))

    def test_reload_takes_a_file_from_the_folder_of_whoever_asks(self):
        self.assertIn('did you mean "pytorch"', self.command("reload", self.pid, "pytoch", status=2))
        self.folder /= "lr=1:bs=2"
        self.folder.mkdir()
        for name in "job.lua", "job":
            (self.folder / name).write_text("return {}")
        self.assertIn(f"now runs {self.folder}/job.lua", self.command("reload", self.pid, "job.lua"))
        self.assertRegex(self.command("top"), " spec +job.lua ")
        self.assertIn("reads as options", self.command("reload", self.pid, "job", status=2))

    def test_the_repl_keeps_its_snapshot_when_the_job_dies(self):
        self.open_repl()
        before = self.enter("snap")
        self.job.kill()
        self.job.wait()
        self.assertIn("`snap` is as it was", self.enter("refresh()"))
        self.assertEqual(self.enter("snap"), before)
        self.assertEqual((self.command("top", "--json"), list(self.folder.glob("sockets/*"))), ("[]\n", []))

    def test_commands_take_a_process_id(self):
        self.assertGreaterEqual(json.loads(self.command("summary", self.pid, "--json"))["allocated_bytes"], 100 * MIB)
        self.assertIn("400 MiB live", self.command("why", self.pid))
        self.command("convert", self.pid, "a.json")
        self.assertEqual(json.loads((self.folder / "a.json").read_text())["moonpool"]["run"]["run_name"], "spec")
        self.assertEqual(len(self.command("report", self.pid, "-o", "plots").splitlines()), 4)
        self.assertIn("no moonpool job of yours has that id", self.command("why", str(os.getpid()), status=2))

    def test_top_has_a_row_for_each_rank_and_passes_over_a_stopped_one(self):
        other = self.start_job(RANK="1")
        rows = json.loads(self.command("top", "--json"))
        self.assertEqual(
            [(row["pid"], row["rank"], row["device"]) for row in rows], [(self.job.pid, 0, 0), (other.pid, 1, 0)]
        )
        self.assertGreaterEqual(rows[0]["peak_reserved_bytes"], 400 * MIB)
        terminal = self.spawn("top")
        for _ in range(2):
            terminal.expect(rf"{self.pid} +spec +default +0 +0 +\d+ +1\d\d MiB +40\d MiB.* [▁-█]+\r")
        terminal.sendintr()
        self.assertEqual(terminal.wait(), 0)
        self.stop(other)
        self.assertEqual(len(self.command("top", "--once").splitlines()), 2)

    def test_top_shows_every_column_on_a_narrow_terminal(self):
        terminal = self.spawn("top", width=60)
        terminal.expect(r"pid .*?last minute.*?[▁-█]+\r")
        self.assertLessEqual(max(map(len, terminal.after.splitlines())), 60)
        self.assertRegex(terminal.after, r"1\d\d MiB")

    def test_reload_swaps_the_policy_or_brings_its_error_back(self):
        def state():
            (row,) = json.loads(self.command("top", "--json"))
            return row["policy"], self.command("repl", self.pid, "-e", "snap:blocks():where{ site = 'weights' }")

        _, weights = state()
        path = self.folder / "job.lua"
        path.write_text("return { use = { require('moonpool').use('pytorch') } }")
        self.command("reload", self.pid, "job.lua")
        self.assertEqual(state(), (str(path), weights))
        path.write_text("return {\n  splt = print }")
        self.assertRegex(self.command("reload", self.pid, status=2), r'job.lua.*did you mean "split"')
        self.assertEqual(state(), (str(path), weights))
        self.assertIn("is not a process id", self.command("reload", "job.lua", status=2))


if __name__ == "__main__":
    unittest.main(testRunner=unittest.TextTestRunner(sys.stdout, verbosity=2))
