#!/usr/bin/env bash
# Build a wheel into the given folder, install it there alone, and use it from outside the checkout.
set -euo pipefail
folder=${1:?usage: scripts/check_wheel.sh FOLDER}
uv() { python3 -m uv "$@"; }

uv build --quiet --wheel --out-dir "$folder" "$(dirname "$0")/.."
cd "$folder"
uv venv --quiet environment
uv pip install --quiet --python environment/bin/python jmjax-*.whl
environment/bin/python -c 'import jmjax as jm; assert len(jm.datasets.pbc()[1]) == 312'
environment/bin/jmjax init starter.toml
environment/bin/jmjax fit starter.toml --out results >/dev/null
test -s results/summary.csv
# Without its marker, the model needs the same libraries and compiles sooner.
sed '/^\[markers/,/^family/d; s/ + value(bili)//' starter.toml >survival.toml
environment/bin/jmjax sample survival.toml --seed 1 --out posterior >/dev/null
test -s posterior/draws.csv
echo "The wheel works outside the checkout."
