# shellcheck shell=bash
# What the gate and the nightly jobs share.
export AWS_EC2_METADATA_DISABLED=true CARGO_INCREMENTAL=0

step() {
  printf '\n== %s s: %s\n' "$SECONDS" "$*"
  "$@"
}

# shellcheck source=scripts/tools.sh
source scripts/tools.sh
