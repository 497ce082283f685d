# shellcheck shell=bash
# What the gate and the nightly jobs share.
export AWS_EC2_METADATA_DISABLED=true

step() {
  printf '\n== %s\n' "$*"
  "$@"
}

# shellcheck source=scripts/tools.sh
source scripts/tools.sh
