#!/usr/bin/env bash
# Run the checks and the benchmarks on a machine with a GPU. A part that fails stops no other.
#
#   gpu.sh [PART...]      all of them by default
#
#   check     every conformance case
#   tiers     every case again, in Vulkan's other two tiers
#   large     tensors past 4 GiB (17 GiB of memory)
#   logits    a real model's logits against the CPU's
#   faithful  ten architectures' logits against transformers', and training losses against the CPU's
#   models    prefill and decode of four synthetic models (40 GB of disk)
#   depth     decode with 8,192 tokens in the cache
#   parallel  eight sequences of 1b together
#   isolated  1b with the plugin in a child process
#   default   1b and 8b with no flags, and on each device by name
#   spill     moe-30b with 8 GiB of the GPU, and on the CPU alone
#   host      1b on the CPU: one sequence and eight
#   unary     f16 unary ops over 1 GiB
#   train     every weight of llama-135m on 8 × 512 tokens, and LoRA over 8b within 10 GiB
#
#   OPDOCK    the command [target/release/opdock]
#   DEVICE    [vulkan]
#   FLAGS     more flags for every call
#   MODELS    the folder of the synthetic models, which are written if missing [~/.cache/opdock-peers/gpu]
#   REAL      the model for `logits` and `faithful` [HuggingFaceTB/SmolLM2-135M-Instruct]
#   UNARY     the ops for `unary` [neg silu gelu gelu_erf tanh exp log sin]
#
# Needs Python with numpy and safetensors.
set -uo pipefail
here=$(dirname "$(readlink -f "$0")")
program=${OPDOCK:-$here/../target/release/opdock}
device=${DEVICE:-vulkan}
models=${MODELS:-$HOME/.cache/opdock-peers/gpu}
real=${REAL:-HuggingFaceTB/SmolLM2-135M-Instruct}
read -ra more <<<"${FLAGS:-}"
flags=(--device "$device" "${more[@]}")
declare -A recipes=(
  [1b]="llama-1b q4_k_m" [8b]="llama-8b q4_k_m" [8bf16]="llama-8b f16" [moe]="moe-30b q4_k_m"
  [135m]="llama-135m f16"
)
status=0

opdock() { "$program" "$@" "${flags[@]}" || status=1; }
# Most of a first run is the driver's compiler, so every core gets a worker.
check() { opdock check --jobs "$(nproc)" "$@"; }

synthesise() {
  local file=$models/$1.gguf shape mix
  read -r shape mix <<<"${recipes[$1]}"
  if [ ! -e "$file" ]; then
    mkdir -p "$models"
    python3 "$here/synth_gguf.py" "$shape" "$mix" "$file.part" && mv "$file.part" "$file"
  fi
  echo "$shape $mix ${*:2}"
}

bench() { synthesise "$@" && opdock bench -m "$models/$1.gguf" "${@:2}"; }

# As `bench`, but not on $device alone.
placed() {
  local flags=("${more[@]}")
  bench "$@"
}

script() { python3 "$here/$1" "${@:2}" --opdock "$program" "${flags[@]}" || status=1; }

# Ten steps on seeded tokens. The first is the warm-up.
train() {
  synthesise "$@"
  python3 -c 'import json, random
random.seed(1)
for _ in range(80): print(json.dumps({"tokens": random.choices(range(2000), k=513)}))' >"$models/data.jsonl"
  opdock train -m "$models/$1.gguf" --data "$models/data.jsonl" -o "$models/trained" --overwrite \
    --seq 512 --steps 10 "${@:2}"
  rm -rf "$models/trained"
}

unary() {
  PYTHONPATH=$here python3 - "$program" "$1" "${flags[@]}" <<'PYTHON' || status=1
import sys
from graphs import Opdock, one_op

program, op, *flags = sys.argv[1:]
seconds = Opdock(program, flags).seconds(one_op(op, ("f16", [1 << 29])))
print(f"{op:11} {2**31 / seconds / 1e12:.2f} TB/s in and out")
PYTHON
}

[ $# -gt 0 ] ||
  set -- check tiers large logits faithful models depth parallel isolated default spill host unary train
for part; do
  echo "== $part (at $SECONDS s)"
  case $part in
    check) check ;;
    tiers)
      for tier in coopmat=off coopmat2=on; do
        [[ $device == vulkan* ]] || break
        echo "$tier"
        check --option "vulkan.$tier"
      done
      ;;
    large) opdock check --large --case large --jobs 1 ;;
    logits) script compare_logits.py "$real" ;;
    faithful) script compare_device.py "$real" ;;
    models) for model in 1b 8b 8bf16 moe; do bench $model; done ;;
    depth) bench 8b -p 0 --depth 8192 ;;
    parallel) bench 1b -p 0 --parallel 8 ;;
    isolated) bench 1b --isolate "${device%:*}" ;;
    default)
      for model in 1b 8b; do
        placed $model
        for plugin in cuda vulkan; do placed $model --device $plugin; done
      done
      ;;
    spill)
      placed moe --memory-limit "$device=8GiB"
      placed moe --device cpu
      ;;
    host)
      placed 1b --device cpu
      placed 1b --device cpu -p 0 --parallel 8
      ;;
    unary) for op in ${UNARY:-neg silu gelu gelu_erf tanh exp log sin}; do unary "$op"; done ;;
    train)
      train 135m --lora-rank 0 --batch 8
      train 8b --batch 1 --memory-limit "$device=10GiB"
      ;;
    *) sed -n '2,/^set /s/^# \?//p' "$0" && exit 2 ;;
  esac
done
exit $status
