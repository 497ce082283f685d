name: CI
on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: '17 2 * * *'
permissions:
  contents: read
jobs:
  check:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        command: >-
          ${{ fromJSON(github.event_name == 'schedule'
          && '["nightly plugin", "nightly restore", "nightly drill", "nightly simulations", "nightly differential", "nightly release"]'
          || '["run"]') }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-java@v4
        with: {distribution: temurin, java-version: 17}
      - uses: actions/setup-python@v5
        with: {python-version: '3.11'}
      - uses: mamba-org/setup-micromamba@v2
        with: {init-shell: none}
      - run: rustup default 1.95.0
      # One test gives a broker a mount namespace of its own.
      - run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: .ci/${{ matrix.command }}
        env: {SEGUE_DENY_ALSO: advisories}
