# shellcheck shell=bash
# What the build and test scripts share. They source it from the repository's root.

target=${CARGO_TARGET_DIR:-$PWD/target}
tools=${XDG_CACHE_HOME:-$HOME/.cache}/segue

# The Linux platforms of a release, and the oldest C library that it runs on.
# shellcheck disable=SC2034
processors=(x86_64 aarch64)
glibc=2.17

# conda_prefix PACKAGE=VERSION: installs it from conda-forge on first use, and prints where it is.
conda_prefix() {
  local prefix=$tools/${1/=/-}
  [[ -d $prefix/conda-meta ]] ||
    micromamba create --quiet --yes --prefix "$prefix" --override-channels --channel conda-forge "$1" >&2 ||
    return
  echo "$prefix"
}

# cross_build PROCESSOR CARGO_ARGUMENT...: builds for that Linux and an old C library, with Zig as the
# C compiler and linker. The files are in $target/PROCESSOR-unknown-linux-gnu/dist.
cross_build() {
  local triple=$1-unknown-linux-gnu zig=$tools/zigbuild-0.24.1
  if [[ ! -x $zig/bin/cargo-zigbuild ]]; then
    python3 -m venv "$zig"
    "$zig/bin/python" -m pip install --quiet ziglang==0.17.1 cargo-zigbuild==0.24.1
  fi
  [[ -d $(rustc --print target-libdir --target "$triple") ]] || rustup target add "$triple"
  PATH=$zig/bin:$PATH cargo zigbuild --locked --profile dist --target "$triple.$glibc" "${@:2}"
}

maven() {
  mvn --batch-mode --no-transfer-progress --file kafka-plugin/pom.xml -Dcargo.target="$target" "$@"
}
