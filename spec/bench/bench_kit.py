"""What the tables of `make bench-torch` share: the fake GPU's environment, and Markdown."""

import os

from moonpool._runtime import layout

MIB = 1 << 20
LARGE_CARD_BYTES = 400_000 * MIB
FAKE = layout.ROOT / "lib/moonpool/fake_cuda"


def on_fake(card_bytes: int = LARGE_CARD_BYTES, **more: str) -> dict[str, str]:
    """The caller's own settings for either allocator are left out."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("MOONPOOL_", "PYTORCH_"))}
    search = ":".join(filter(None, [str(FAKE), os.environ.get("LD_LIBRARY_PATH")]))
    fake = {"LD_LIBRARY_PATH": search, "LD_PRELOAD": "libcuda.so.1", "MOONPOOL_FAKE_BYTES": str(card_bytes)}
    return kept | fake | {"MOONPOOL_OUT": "none"} | more


def print_table(title: str, columns: list[str], rows: list[list[str]]) -> None:
    lines = [columns, ["---"] * len(columns), *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    print(f"\n{title}\n")
    for line in lines:
        print("| " + " | ".join(map(str.ljust, line, widths)) + " |", flush=True)
