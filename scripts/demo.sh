#!/bin/sh
# Profiles a few training steps of resnet18 into a new folder under out/.
# Usage: sh scripts/demo.sh BIN, where BIN is the folder that holds the opscope command.
set -eu

opscope="$(cd "${1:-.venv/bin}" && pwd)/opscope"
example="$(cd "$(dirname "$0")/../examples" && pwd)/image_classification.py"

mkdir -p out
number=1
while [ -e "out/demo-$number" ]; do number=$((number + 1)); done
folder="out/demo-$number"
mkdir "$folder"
cd "$folder"

"$opscope" run -o resnet18.opscope "$example" --model resnet18 --dataset dummy --lr 0.01 \
    --batch-size 4 --num-batch 10 --epochs 1 --num-worker 1 --log-interval 5 --save-frequency 0
printf '\nOperators\n'
"$opscope" stats resnet18.opscope --top 15
"$opscope" export resnet18.opscope -o resnet18.json
"$opscope" report resnet18.opscope -o resnet18.html

printf '\nThe capture:      %s\n' "$folder/resnet18.opscope"
printf 'The Chrome trace: %s\n' "$folder/resnet18.json"
printf 'The HTML report:  %s\n' "$folder/resnet18.html"
