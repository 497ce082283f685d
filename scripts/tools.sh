# shellcheck shell=bash
# What the build and test scripts share. They source it from the repository's root.

target=${CARGO_TARGET_DIR:-target}
[[ $target == /* ]] || target=$PWD/$target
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

# debian_root ARCHITECTURE PACKAGE...: unpacks Debian's packages on first use, and prints where they are.
# It needs a Debian host, whose own packages it leaves alone.
debian_root() {
  local root=$tools/debian-$1-$2
  [[ -d $root ]] || (
    mkdir -p "$tools" && new=$(mktemp -d "$root.XXXXXX") && cd "$new" &&
      mkdir -p apt/lists/partial && touch apt/status || exit
    apt=(apt-get -qq -o "APT::Architecture=$1" -o "APT::Architectures=$1" -o "Dir::State=$new/apt"
      -o "Dir::State::status=$new/apt/status" -o "Dir::Cache=$new/apt" -o APT::Sandbox::User="$(id -un)")
    "${apt[@]}" update && "${apt[@]}" download "${@:2}" || exit
    for package in *.deb; do dpkg --extract "$package" . || exit; done
    # Links to settings must not lead to the host's.
    find . -lname '/etc/*' -exec sh -c 'ln -sfn "$0$(readlink "$1")" "$1"' "$root" {} \;
    rm -rf apt ./*.deb && mv "$new" "$root"
  ) >&2 || return
  echo "$root"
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
