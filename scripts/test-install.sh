#!/bin/sh
# Installs opscope from a wheel, an sdist and git, each into a new environment outside the checkout, and
# profiles a PyTorch program with it. The environments borrow the given Python's packages, torch among them.
set -eu
python=$1
checkout=$(pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

"$python" -m build --outdir "$scratch/dist" >"$scratch/build.log" 2>&1 || { cat "$scratch/build.log"; exit 1; }
borrowed=$("$python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
cd "$scratch"
export OPSCOPE_CACHE_DIR="$scratch/cache"
echo 'import torch; torch.nn.Linear(4, 4)(torch.ones(4)).sum().backward()' >program.py

for source in dist/*.whl dist/*.tar.gz "git+file://$checkout"; do
  rm -rf venv program.opscope
  "$python" -m venv venv
  venv/bin/pip install --quiet "$source"
  echo "$borrowed" >"$(venv/bin/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/borrowed.pth"
  venv/bin/opscope run --quiet program.py 2>notices
  if grep -v 'compiling the probe' notices; then exit 1; fi
  venv/bin/opscope stats program.opscope | grep -q AddmmBackward0
  venv/bin/opscope report program.opscope -o program.html
  echo "works: ${source##*/}"
done
