#!/usr/bin/env bash
# Copies the installed vLLM into a scratch git repository, and shows that each patch's test fails there before
# `git am` and passes after. Given a new folder, it works in that one and leaves it with every patch applied.
set -euo pipefail
patches=$(cd "$(dirname "$0")" && pwd)
python=${PYTHON:-$patches/../.venv/bin/python}

die() {
  echo "$1" >&2
  exit 1
}

installed=$("$python" -c 'from importlib.metadata import distribution as d; print(d("vllm").locate_file(""))') ||
  die "$python has no vLLM. Run make setup, or set PYTHON to the absolute path of one that has."
[ -d "$installed/vllm-0.36.0.dist-info" ] || die "The patches are against vLLM 0.36.0, which is not in $installed."

scratch=
if [ $# -gt 0 ]; then
  mkdir -- "$1" || die "Usage: $0 [NEW_FOLDER]"
  cd -- "$1"
else
  scratch=$(mktemp -d)
  cd "$scratch"
fi
runs=$PWD/runs
trap 'rm -rf "${scratch:-$runs}"' EXIT

# Neither the caller's git settings nor our plugin may take part.
# shellcheck disable=SC2046
unset $(git rev-parse --local-env-vars)
export GIT_CONFIG_GLOBAL=/dev/null GIT_CONFIG_NOSYSTEM=1
export VLLM_PLUGINS='' VLLM_TARGET_DEVICE=cpu VLLM_NO_USAGE_STATS=1 HF_HUB_OFFLINE=1 PYTEST_DISABLE_PLUGIN_AUTOLOAD=1

# The bytecode comes along, with its dates, to keep the imports quick.
(cd "$installed" && find vllm -name '*.py' -o -name '*.pyc' | tar -cf - -T -) | tar -xf -
git init --quiet
git config user.name vllm-ironwood
git config user.email vllm-ironwood@example.invalid
git config core.compression 0
git config core.trustctime false # a new hard link changes it
git config maintenance.auto false
echo __pycache__ >.git/info/exclude
git add vllm
git commit --quiet --message 'vLLM 0.36.0'

# Runs the tests in a hard-linked copy, with one patch, `all` of them or `none`. git replaces a file to change it.
run_tests() {
  local name=$1 wanted=0 status=0 patch
  mkdir -p "$runs/$name"
  cp -al vllm .git "$runs/$name"
  cd "$runs/$name"
  case $name in
    all) git am --quiet "$patches"/*.patch ;;
    none)
      wanted=1 # pytest exits with 1 when tests ran and failed, and with more when they could not run
      for patch in "$patches"/*.patch; do git apply --include 'tests/*' "$patch"; done
      ;;
    *) git am --quiet "$patches/$name" ;;
  esac
  "$python" -m pytest -q -c /dev/null --rootdir . -p no:cacheprovider tests >log 2>&1 || status=$?
  [ "$status" = "$wanted" ] || die "$(cat log)"$'\n'"pytest exited with $status, not $wanted. Patches applied: $name."
}

# Importing vLLM takes most of the time, so the runs go two at a time, and one of them has all the tests fail.
export -f die run_tests
export patches python runs
names=$(cd "$patches" && ls -- *.patch)
# shellcheck disable=SC2016
xargs -n 1 -P 2 bash -euc 'run_tests "$0"' <<<"all none $names"

for name in $names; do
  echo "$name"
  test_file=$(git -C "$runs/$name" ls-files tests)
  failures=$(grep -cF "FAILED $test_file::" "$runs/none/log") || die "$test_file passes without its patch."
  echo "  before: $failures failed"
  echo "  after: $(tail -n 1 "$runs/$name/log")"
done
echo "Together: $(tail -n 1 "$runs/all/log")"
git am --quiet "$patches"/*.patch
