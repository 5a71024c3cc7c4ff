#!/bin/sh
# pythons.sh FOLDER VERSION...: runs stack_cases.py on each of these Pythons, which it installs there from conda-forge.
# A version that ends in t is free-threaded.
folder=$1 passed=0 failed=0
shift
if ! command -v micromamba >/dev/null; then
  echo "These Pythons come from conda-forge: install micromamba, and try again." >&2
  exit 1
fi

for version; do
  case $version in
  *t) build='*_cp3*t' ;;
  3.1[012].*) build='*_cpython' ;;
  *) build="*_cp3$(echo "$version" | cut -d . -f 2)" ;;
  esac
  python=$folder/$version/bin/python
  [ -x "$python" ] ||
    micromamba create -y -q -p "$folder/$version" -c conda-forge --override-channels "python=${version%t}=$build" >&2
  if output=$("$python" -B "$(dirname "$0")/stack_cases.py" 2>&1); then
    echo "passed  Python $version" && passed=$((passed + 1))
  else
    echo "failed  Python $version: $output" && failed=$((failed + 1))
  fi
done
echo "$passed passed, $failed failed"
[ $failed = 0 ]
