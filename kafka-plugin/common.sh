# shellcheck shell=bash
# What build, test and bench share. They source it from the repository's root.

# shellcheck source=kafka-plugin/broker.sh
source kafka-plugin/broker.sh
# shellcheck source=localstack/servers.sh
source localstack/servers.sh

target=${CARGO_TARGET_DIR:-$PWD/target}
jar=$target/kafka-plugin/segue-kafka.jar
driver_pid=

# java_compile OUT CLASSPATH SOURCE...
java_compile() {
  mkdir -p "$1"
  # Without -proc:none, javac would run an annotation processor that log4j brings.
  javac -Xlint:all -Werror --release 17 -proc:none -encoding UTF-8 -d "$1" -cp "$2" "${@:3}"
}

# Makes the folder $work. On any exit everything is stopped, and $work is kept only after a failure.
work_start() {
  work=$(mktemp -d "${TMPDIR:-/tmp}/segue-kafka.XXXXXX")
  trap work_finish EXIT
  aws_test_environment
}

work_finish() {
  local status=$? pid_file
  if [[ -n $driver_pid ]]; then
    # It ends the programs that it started, so none can start a broker after this.
    { kill "$driver_pid" && wait "$driver_pid"; } 2>/dev/null || true
  fi
  for pid_file in "$work"/*/pid; do
    kafka_kill "${pid_file%/pid}" || true
  done
  servers_stop
  if ((status == 0)); then
    rm -rf "$work"
  else
    rm -rf "$work/s3" "$work/segue-kafka.jar"
    echo "Logs and data are kept in $work" >&2
  fi
}

# driver_run CLASS ARGUMENT...: compiles the drivers and runs one against the jar.
driver_run() {
  local classpath status=0
  # A copy, so that a build in the meantime changes nothing under a broker.
  cp "$jar" "$work/"
  classpath=$(kafka_classpath):$work/segue-kafka.jar
  java_compile "$work/classes" "$classpath" kafka-plugin/drivers/*.java
  # In the background, so that a signal is handled at once.
  java -cp "$classpath:$work/classes" -Dorg.apache.logging.log4j.level=OFF \
    -Dsegue.work="$work" -Dsegue.command="$target/debug/segue" "$@" &
  driver_pid=$!
  wait "$driver_pid" || status=$?
  driver_pid=
  return "$status"
}
