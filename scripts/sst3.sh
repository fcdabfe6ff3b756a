#!/usr/bin/env bash
# Trains each classifier on SST-3, and compares them on the test set.
# usage: scripts/sst3.sh [DIRECTORY] [RECIPE ...]
# Needs `lm data get sst3`. Run it again to resume.
set -euo pipefail
runs=${1:-runs/sst3}
shift || true
(($#)) || set -- rules perceptron linear generative cbow deep_cbow cnn lstm transformer minilm
data="${LM_DATA_DIR:-$HOME/.local/share/lm}/sst3"

lm train --config=classify --config.data.train="$data/train.txt" --workdir="$runs/classify"
for recipe; do
  lm train --config="sst3:$recipe" --workdir="$runs/$recipe"
done
lm compare "$runs/classify" "${@/#/$runs/}" --data="$data/test.txt"
