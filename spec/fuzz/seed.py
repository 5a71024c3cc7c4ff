"""seed.py FUZZER FOLDER: fills a fuzzer's corpus from the project's own files."""

import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

LARGEST = 8192
REQUESTS = (
    ("status", ""),
    ("snapshot", ""),
    ("reload", "./job.lua:every=10\0"),
    ("trim", "\0\0"),
    ("limit", "4096\0001\0"),
    ("standing", "a" * 32 + "\x004096\0"),
    ("give", "a" * 32 + "\x004096" * 6 + "\0server\0"),
    ("ok", "4096\0" * 11),
    ("ok", "4096\0" * 2),
)


def snapshots() -> list[bytes]:
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([sys.executable, "spec/data/make_snapshots.py", folder], check=True)
        shutil.copy("spec/data/format1.pickle", folder)
        # "laughs" is refused only after much work.
        return [path.read_bytes() for path in sorted(Path(folder).iterdir()) if path.name != "laughs"]


def names() -> list[bytes]:
    texts = (
        path.read_text()
        for path in [*Path("policies").iterdir(), Path("docs/watching.md"), Path("spec/lua/names/names_spec.lua")]
    )
    return [
        f"{name}\0my run".encode() for text in texts for name in re.findall(r'["`]([^"`\n]*\{\w[^"`\n]*)["`]', text)
    ]


def requests() -> list[bytes]:
    return [f"moonpool 2 {word} {len(arguments)}\n{arguments}".encode() for word, arguments in REQUESTS]


SEEDS = {"pickle": snapshots, "snapshot": snapshots, "names": names, "protocol": requests}
corpus = Path(sys.argv[2])
corpus.mkdir(parents=True, exist_ok=True)
for number, seed in enumerate(SEEDS[sys.argv[1]]()):
    if len(seed) <= LARGEST:
        (corpus / f"seed{number}").write_bytes(seed)
