"""A job on the fake reads its own writes, and changes no real file."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import unittest
from pathlib import Path

BUILD = Path(os.environ["MOONPOOL_BUILD"])
RANDOM_CALLS = Path(__file__).with_name("random_calls.py").resolve()
NOBODY = 65534

# It runs a command as a container would that refuses some system calls.
REFUSER = r"""
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>
int main(int count, char **words) {
  struct sock_filter steps[] = {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0), BPF_JUMP(BPF_JMP | BPF_JEQ, REFUSED, 0, 1),
                                BPF_STMT(BPF_RET, SECCOMP_RET_ERRNO | EPERM), BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW)};
  if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) || prctl(PR_SET_SECCOMP, 2, &(struct sock_fprog){4, steps})) return 99;
  return execvp(words[1], words + 1);
}
"""
STATIC = r"""
#include <stdio.h>
#include <unistd.h>
int main(void) {
  FILE *file = fopen("next", "w");
  return !file || fputs("static", file) < 0 || fclose(file) || rename("next", "best.pt") || unlink("log.txt");
}
"""
OTHER_MEANS = """
import ctypes, mmap, os, socket, sqlite3, tempfile
read = lambda name: open(name).read()
with open("best.pt", "r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
    mapped[:4] = b"mmap"
assert read("best.pt") == "mmap"

kept = os.open("log.txt", os.O_RDONLY)
os.fchmod(kept, 0), os.utime(kept, (0, 0)), os.chown(kept, -1, -1)
open(f"/proc/self/fd/{kept}", "w").write("reopened")
assert read("log.txt") == "reopened"

os.link("old/step9.pt", "hard"), os.symlink(os.path.abspath("old/step9.pt"), "soft")
open("hard", "w").write("hard"), open("soft", "a").write("soft")
open(f"/proc/self/root{os.getcwd()}/old/../old/step9.pt", "a").write("root")
assert (read("hard"), read("old/step9.pt")) == ("hard", "goodsoftroot")
os.chmod("old", 0o500), os.utime("old", (0, 0)), os.chmod(".", 0o700), os.mkfifo("pipe")

with sqlite3.connect("runs.db") as base:
    base.execute("create table runs (loss)")
with tempfile.TemporaryFile(dir=".") as file:
    file.write(b"nameless")
os.makedirs(deep := "folder/" * 14)
server, client = socket.socket(socket.AF_UNIX), socket.socket(socket.AF_UNIX)
server.bind(deep + "s"), server.listen(), client.connect(deep + "s")
assert ctypes.CDLL(None).syscall(425, 1, ctypes.create_string_buffer(120)) == -1, "io_uring would go unseen"
"""


def state_of(folder):
    found = {}
    for path in [folder, *folder.rglob("*")]:
        status = path.lstat()
        contents = os.readlink(path) if path.is_symlink() else path.is_file() and path.read_bytes()
        found[path] = status.st_mode, status.st_mtime_ns, status.st_ctime_ns, contents
    return found


class Cases(unittest.TestCase):
    def setUp(self):
        top = tempfile.TemporaryDirectory()
        self.addCleanup(top.cleanup)
        self.top = Path(top.name).resolve()
        self.folder, self.scratch, self.home = (self.top / name for name in ("job", "tmp", "home"))
        for folder in self.folder / "old", self.scratch, self.home:
            folder.mkdir(parents=True)
        for name in "best.pt", "log.txt", "old/step9.pt":
            (self.folder / name).write_text("good")
        self.program = BUILD / "bin/moonpool"
        self.env = {"PATH": os.environ["PATH"], "TMPDIR": str(self.scratch), "HOME": str(self.home)}

    def on_fake(self, script, *options, before=(), status=0, **more):
        words = [sys.executable, "-B", "-c", script] if script.startswith("\n") else ["sh", "-ec", script]
        command = [*before, self.program, "run", "--fake", "1GiB", *options, "--", *words]
        done = subprocess.run(command, cwd=self.folder, env=self.env, capture_output=True, text=True, **more)
        self.assertEqual(done.returncode, status, done.stderr)
        return done

    def harmless(self, script, **options):
        before = state_of(self.folder)
        done = self.on_fake(script, **options)
        self.assertEqual(state_of(self.folder), before)
        self.assertEqual(self.leftovers(), [])
        return done

    def leftovers(self):
        deadline = time.monotonic() + 30
        while (found := list(self.scratch.glob("moonpool-files-*"))) and time.monotonic() < deadline:
            time.sleep(0.02)
        return found

    def compiled(self, source, *flags):
        subprocess.run(["cc", "-xc", "-", *flags, "-o", self.top / "program"], input=source, text=True, check=True)
        return self.top / "program"

    def test_gets_the_same_answers_to_random_calls_as_for_real(self):
        for seed in range(12):
            shutil.rmtree(self.folder)
            self.folder.mkdir()
            calls = f"{sys.executable} -B {RANDOM_CALLS}"
            subprocess.run(f"{calls} {1000 + seed} 400", shell=True, cwd=self.folder, capture_output=True, check=True)
            faked = self.harmless(f"{calls} {seed} 600").stdout
            real = subprocess.check_output(f"{calls} {seed} 600", shell=True, cwd=self.folder, text=True)
            self.assertEqual(faked.splitlines(), real.splitlines(), seed)

    def test_is_told_what_it_would_have_written(self):
        script = "echo bad >best.pt; : <>log.txt; rm -r old; mkdir -p out/1; echo >out/1/a; echo >gone; rm gone"
        said = self.harmless(script).stderr
        self.assertIn("the job would have changed best.pt; deleted old/; made out/.", said)
        self.assertNotIn("would have", self.harmless("cat best.pt").stderr)

    def test_changes_nothing_by_other_means(self):
        self.harmless(OTHER_MEANS)

    def test_changes_nothing_through_a_static_program_or_an_empty_environment(self):
        script = f"env -i {self.compiled(STATIC, '-static')}; env -i /bin/cat best.pt; test ! -e log.txt"
        self.assertEqual(self.harmless(script).stdout, "static")

    def test_runs_what_it_has_built(self):
        script = """mkdir bin; ln -s /bin/sh bin/shell; printf '#!%s/bin/shell -e\\necho "$1"' "$PWD" >bin/tool
            chmod +x bin/tool; PATH=$PWD/bin:$PATH tool script
            echo 'int answer(void) { return 7; }' | cc -shared -xc - -o libmade.so
            echo 'int answer(void); int main(void) { return answer(); }' | cc -xc - -L. -lmade -o made
            LD_LIBRARY_PATH=. ./made || echo $?"""
        self.assertEqual(self.harmless(script).stdout, "script\n7\n")

    def test_keeps_the_times_of_folders_and_its_place_in_one_that_it_renames(self):
        (self.folder / "later").mkdir()
        (self.folder / "old/run").write_text('#!/bin/sh\necho "$0"')
        os.utime(self.folder / "old", (1, 1))
        os.utime(self.folder / "later", (2, 2))
        script = """echo >old/step9.pt; ls -td old later; cd old; mv ../old ../new; ls; basename "$(/bin/pwd)"
            chmod +x run; ./run; cd ..; ls -td new later; rm new/run; ls -td new later"""
        expected = "later old run step9.pt new ./run later new new later"
        self.assertEqual(self.harmless(script).stdout.split(), expected.split())

    def test_imports_a_module_that_it_has_just_written(self):
        script = """
import importlib.util
assert not importlib.util.find_spec("made")
open("made.py", "w").write("print('imported')")
import made"""
        os.utime(self.folder, (1, 1))
        self.assertEqual(self.harmless(script).stdout, "imported\n")

    def test_lists_and_empties_a_large_folder(self):
        for number in range(3000):
            (self.folder / "old" / f"a-sample-with-a-long-name-{number}").touch()
        script = "touch old/new; rm old/step9.pt; ls old | wc -l; find old -type f -delete; ls -A old; rmdir old"
        self.assertEqual(self.harmless(script).stdout, "3001\n")

    def test_needs_no_privileges_and_no_namespaces(self):
        refuser, user = self.compiled(REFUSER, "-DREFUSED=SYS_unshare"), {}
        if os.getuid() == 0:
            for part in "bin", "lib":
                shutil.copytree(BUILD / part, self.top / part)
            self.program, user = self.top / "bin/moonpool", {"user": NOBODY, "group": NOBODY, "extra_groups": []}
            subprocess.run(["chown", "-R", f"{NOBODY}", self.top], check=True)
        (self.folder / "old").chmod(0o555)
        script = "echo bad >best.pt; cat best.pt; touch old/new || rm old/step9.pt || echo refused; mkdir -m 0 shut"
        self.assertEqual(self.harmless(script, before=[refuser], **user).stdout, "bad\nrefused\n")

    def test_does_not_start_where_it_cannot_be_traced(self):
        refuser = self.compiled(REFUSER, "-DREFUSED=SYS_ptrace")
        self.assertIn("--write", self.harmless("echo bad >best.pt", before=[refuser], status=2).stderr)

    def test_writes_real_files_when_it_is_allowed_to(self):
        self.assertIn("may overwrite a good one", self.on_fake("printf bad >best.pt", "--write").stderr)
        self.assertEqual((self.folder / "best.pt").read_text(), "bad")

    def test_keeps_downloads_but_cannot_spoil_them(self):
        model = self.folder / "cache/models--org--name"
        download = f"""mkdir -p {model}/blobs {model}/snapshots/1 ~/.cache/torch/hub ~/.cache/huggingface/datasets
            printf good >{model}/blobs/ab.incomplete; mv {model}/blobs/ab.incomplete {model}/blobs/ab
            ln -s ../../blobs/ab {model}/snapshots/1/weights; printf good >~/.cache/torch/hub/resnet
            echo made up >~/.cache/huggingface/datasets/mapped; echo made up >{model}/snapshots/1/weights
            mkdir ~/.cache/torch/hub/checkpoints; echo made up >~/.cache/torch/hub/checkpoints/mine.pth"""
        self.on_fake(download)
        self.harmless("mkdir datasets--squad; echo >datasets--squad/scores; echo >models--gpt2.json")
        self.assertEqual((model / "snapshots/1/weights").read_text(), "good")
        self.harmless(f"cd {model}/snapshots/1; echo >weights; echo >new; mv new weights; rm -r {model} ~/.cache")
        self.assertEqual([path.read_text() for path in self.home.rglob("*") if path.is_file()], ["good"])

    def test_leaves_the_files_of_moonpool_itself(self):
        source = Path("spec/data/format1.pickle").resolve()
        script = f"""rm -r old; mkdir old new; cd new; echo >loss; {self.program} convert {source} kept.json; ls
            {self.program} convert {source} ../old/too.json; ls ../old
            cd "$(mktemp -d)"; {self.program} convert {source} passing.json; rm -r "$PWD\""""
        listed = [line for line in self.on_fake(script).stdout.split("\n") if line and " " not in line]
        self.assertEqual(listed, ["kept.json", "loss", "too.json"])
        files = sorted(str(path.relative_to(self.folder)) for path in self.folder.rglob("*") if path.is_file())
        self.assertEqual(files, ["best.pt", "log.txt", "new/kept.json", "old/step9.pt", "old/too.json"])
        self.assertEqual((self.leftovers(), list(self.scratch.iterdir())), ([], []))

    def test_keeps_its_own_process_id_output_and_signals(self):
        words = "sh", "-c", "echo $$ >/dev/stdout; echo bad >best.pt; kill -STOP $$; exec sleep 600"
        command = self.program, "run", "--fake", "1GiB", "--", *words
        with subprocess.Popen(command, cwd=self.folder, env=self.env, stdout=-1, stderr=-1, text=True) as job:
            self.assertEqual(int(job.stdout.readline()), job.pid)
            self.assertTrue(os.WIFSTOPPED(os.waitpid(job.pid, os.WUNTRACED)[1]))
            job.send_signal(signal.SIGCONT)
            job.terminate()
            self.assertIn("changed best.pt", job.communicate()[1])
        self.assertEqual((job.returncode, self.leftovers()), (-signal.SIGTERM, []))

    def test_stays_protected_in_a_run_of_its_own(self):
        script = f"{self.program} run --fake 1GiB --write sh -c 'echo bad >best.pt'; cat best.pt"
        self.assertEqual(self.harmless(script + f"; {self.program} run --fake 1GiB rm log.txt").stdout, "bad\n")


if __name__ == "__main__":
    unittest.main(testRunner=unittest.TextTestRunner(sys.stdout, verbosity=2))
