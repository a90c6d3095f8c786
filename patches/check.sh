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

if [ $# -gt 0 ]; then
  mkdir -- "$1" || die "Usage: $0 [NEW_FOLDER]"
  cd -- "$1"
else
  scratch=$(mktemp -d)
  trap 'rm -rf "$scratch"' EXIT
  cd "$scratch"
fi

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
git config maintenance.auto false
echo __pycache__ >.git/info/exclude
git add vllm
git commit --quiet --message 'vLLM 0.36.0'
git tag stock

# pytest exits with 1 when tests ran and failed, and with more when they could not run.
run_tests() {
  local wanted=$1 moment=$2 status=0
  log=$("$python" -m pytest -q -c /dev/null --rootdir . -p no:cacheprovider tests 2>&1) || status=$?
  [ "$status" = "$wanted" ] || die "$log"$'\n'"pytest exited with $status $moment, not with $wanted."
}

# Importing vLLM takes most of the time, so one run has all the tests fail.
for patch in "$patches"/*.patch; do
  git apply --include 'tests/*' "$patch"
done
run_tests 1 'without the patches'
stock_log=$log
rm -r tests

for patch in "$patches"/*.patch; do
  basename "$patch"
  git am --quiet "$patch"
  test_file=$(git ls-files tests)
  failures=$(grep -cF "FAILED $test_file::" <<<"$stock_log") || die "$test_file passes without its patch."
  run_tests 0 'after the patch'
  echo "  before: $failures failed"
  echo "  after: ${log##*$'\n'}"
  git reset --quiet --hard stock
done
git am --quiet "$patches"/*.patch
run_tests 0 'with all the patches'
echo "Together: ${log##*$'\n'}"
