"""random_calls.py SEED COUNT: makes random file calls in the current folder, and prints what each gives."""

import os
import random
import shutil
import stat
import sys

dice = random.Random(int(sys.argv[1]))


def path():
    return "/".join(dice.choice("abc") for _ in range(dice.choice([1, 1, 2, 2, 3])))


def write(name, mode):
    with open(name, mode) as file:
        file.write(str(dice.random()))


def read(name):
    with open(name) as file:
        return file.read()


def from_within(folder, name):
    home = os.getcwd()
    os.chdir(folder)
    try:
        write(name, "a")
        return os.path.relpath(os.getcwd(), home), sorted(os.listdir())
    finally:
        os.chdir(home)


def by_descriptor(folder, name):
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.mkdir(name, dir_fd=descriptor)
        return sorted(os.listdir(descriptor)), sorted(os.listdir(descriptor))
    finally:
        os.close(descriptor)


def look(name):
    found = os.lstat(name)
    return stat.S_IFMT(found.st_mode), stat.S_ISREG(found.st_mode) and (found.st_size, found.st_mode)


CALLS = [
    lambda: write(path(), dice.choice(["w", "a", "x", "r+"])),
    lambda: read(path()),
    lambda: sorted((entry.name, entry.is_dir(follow_symlinks=False)) for entry in os.scandir(path())),
    lambda: look(path()),
    lambda: os.mkdir(path()),
    lambda: os.mkdir(path()),
    lambda: os.rmdir(path()),
    lambda: os.unlink(path()),
    lambda: os.rename(path(), path()),
    lambda: os.rename(path(), path()),
    lambda: os.symlink(path(), path()),
    lambda: os.readlink(path()),
    lambda: os.truncate(path(), dice.randrange(4)),
    lambda: os.chmod(path(), dice.choice([0o700, 0o755])),
    lambda: from_within(path(), dice.choice("abc")),
    lambda: by_descriptor(path(), dice.choice("abc")),
    lambda: dice.random() < 0.2 and shutil.rmtree(path()),
]

for _ in range(int(sys.argv[2])):
    chosen = dice.randrange(len(CALLS))
    try:
        print(chosen, CALLS[chosen]())
    except OSError as error:
        is_rename = chosen in (8, 9)  # Linux promises no order among its several reasons.
        print(chosen, "failed" if is_rename else error.errno)
print(sorted((top, sorted(folders), sorted(files)) for top, folders, files in os.walk(".")))
