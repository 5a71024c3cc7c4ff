#!/bin/sh
# packages.sh [--check] build|busted|test|drivers|sanitize|fuzz|torch|lint: installs the Debian or Ubuntu packages that
# a job needs. With --check, or without the rights to install, it prints the command for any that are missing and fails.
set -eu

may_install=true
if [ "$1" = --check ]; then
  may_install=false
  shift
fi

missing=
need() { # PACKAGE COMMAND...: the package is missing if the command fails
  package=$1
  shift
  "$@" >/dev/null 2>&1 || missing="$missing $package"
}
links() { echo 'int main(void) { return 0; }' | ${CC:-cc} -x c - "$@" -o /dev/null; }

case $1 in
build)
  need build-essential links
  need pkg-config command -v pkg-config
  need luajit command -v luajit
  need libluajit-5.1-dev pkg-config --exists luajit
  need lua-cjson links -Wl,--allow-shlib-undefined -l:liblua5.1-cjson.so.0
  need libedit-dev links -include histedit.h
  need zlib1g-dev links -include zlib.h -lz
  ;;
busted)
  need lua-busted command -v busted
  ;;
test)
  need lua-busted command -v busted
  need rclone command -v rclone
  need python3 command -v python3
  ;;
drivers)
  need python3-pexpect /usr/bin/python3 -c 'import pexpect'
  need chromium-driver test -x /usr/bin/chromedriver
  need python3-selenium /usr/bin/python3 -c 'import selenium'
  ;;
sanitize)
  # It brings the sanitizers' libraries for the system's compiler.
  need "libgcc-$(${CC:-cc} -dumpversion | cut -d. -f1)-dev" links -fsanitize=address,undefined
  need "libgcc-$(${CC:-cc} -dumpversion | cut -d. -f1)-dev" links -fsanitize=thread
  need util-linux command -v setarch
  ;;
fuzz)
  need clang-14 command -v clang-14
  need libclang-rt-14-dev dpkg -s libclang-rt-14-dev
  ;;
torch)
  need python3-venv python3 -c 'import ensurepip'
  need python3-dev python3 -c 'import sysconfig; open(sysconfig.get_path("include") + "/Python.h")'
  need g++ command -v g++
  ;;
lint)
  need clang-format-14 command -v clang-format-14
  need clang-tidy-14 command -v clang-tidy-14
  need lua-check command -v luacheck
  need shellcheck command -v shellcheck
  ;;
esac
[ -n "$missing" ] || exit 0

if ! command -v apt-get >/dev/null; then
  echo "Install your system's equivalents of these Debian packages, and try again:$missing" >&2
  exit 1
fi
as_root=
[ "$(id -u)" = 0 ] || as_root='sudo '
has_rights() { # On a terminal sudo may ask for a password.
  [ -z "$as_root" ] || sudo -n true 2>/dev/null || { [ -t 0 ] && command -v sudo >/dev/null && sudo -v; }
}
if ! { $may_install && has_rights; }; then
  echo "Packages are missing. Install them, and try again:" >&2
  echo "  ${as_root}apt-get update && ${as_root}apt-get install -y$missing" >&2
  exit 1
fi
echo "Installing$missing" >&2
$as_root apt-get update -qq >&2 || echo "The package lists could not be refreshed; trying the old ones." >&2
# shellcheck disable=SC2086 # a list of words
$as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends $missing >&2
