#!/usr/bin/env bash
# A single-node Apache Kafka on loopback, for tests. Run it as a command, or source it for
# kafka_start, kafka_stop, kafka_kill, kafka_restart and kafka_classpath, which take the same
# arguments. All state is in the broker's folder, so one process can stop what another started.

_kafka_home=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)/broker
_kafka_cache=${XDG_CACHE_HOME:-$HOME/.cache}/segue
_kafka_wait_seconds=180

_kafka_usage() {
  cat <<'END'
usage: broker.sh start DIR [PROPERTIES [JVM_OPTION...]]   start a broker and wait until it is ready
       broker.sh stop DIR                                 shut it down cleanly
       broker.sh kill DIR                                 crash it
       broker.sh restart DIR [PROPERTIES [JVM_OPTION...]] stop, then start
       broker.sh classpath                                print Kafka's class path

PROPERTIES is a file of broker settings that override the defaults; /dev/null gives none. A later
start in the same DIR keeps the data and ports, and without PROPERTIES the settings and options too.

DIR/bootstrap holds host:port, DIR/pid the process id, DIR/broker.log the log of every run, and
DIR/data the partitions. Needs Java 17 or later, Maven, python3 and ps.
END
}

# Fetches the jars on first use, and again when the pom changes.
kafka_classpath() (
  local jars fetched
  jars=$_kafka_cache/kafka-$(cksum <"$_kafka_home/pom.xml" | cut -d ' ' -f 1)
  if [[ ! -d $jars ]]; then
    _kafka_require mvn || exit
    echo "Fetching Kafka into $jars" >&2
    mkdir -p "$_kafka_cache" && fetched=$(mktemp -d "$jars.XXXXXX") || exit
    trap 'rm -rf "$fetched"' EXIT
    mvn --batch-mode --quiet --file "$_kafka_home/pom.xml" dependency:copy-dependencies \
      -DoutputDirectory="$fetched" >&2 || exit
    # Renamed into place, so that an interrupted or concurrent fetch is never taken as complete.
    [[ -d $jars ]] || mv "$fetched" "$jars" || exit
  fi
  set -- "$jars"/*.jar
  IFS=:
  echo "$*"
)

kafka_start() {
  local dir classpath option java
  _kafka_require java python3 ps && mkdir -p "$1" && dir=$(cd "$1" && pwd -P) || return
  if _kafka_running "$dir"; then
    echo "error: a broker is already running in $dir" >&2
    return 1
  fi
  classpath=$(kafka_classpath) && _kafka_configure "$dir" "${@:2}" || return

  java=(java -Xms128m -Xmx512m -Djava.net.preferIPv4Stack=true
    "-Dlog4j2.configurationFile=$_kafka_home/log4j2.properties")
  if [[ ! -f $dir/data/meta.properties ]]; then
    # Test brokers never meet, so they can share a cluster id.
    CLASSPATH=$classpath "${java[@]}" -XX:TieredStopAtLevel=1 kafka.tools.StorageTool format \
      --cluster-id c2VndWUtdGVzdC1rYWZrYQ --config "$dir/server.properties" \
      >>"$dir/broker.log" 2>&1 || _kafka_fail "$dir" "could not be formatted" || return
  fi
  while IFS= read -r option; do
    [[ -z $option ]] || java+=("$option")
  done <"$dir/jvm.options"

  local starts pid deadline=$((SECONDS + _kafka_wait_seconds))
  starts=$(_kafka_count_starts "$dir")
  CLASSPATH=$classpath "${java[@]}" kafka.Kafka "$dir/server.properties" \
    </dev/null >>"$dir/broker.log" 2>&1 &
  pid=$!
  disown "$pid"
  echo "$pid" >"$dir/pid"
  while (($(_kafka_count_starts "$dir") == starts)); do
    if ! kill -0 "$pid" 2>/dev/null; then
      rm -f "$dir/pid"
      _kafka_fail "$dir" "exited while starting" || return
    elif ((SECONDS > deadline)); then
      kafka_kill "$dir"
      _kafka_fail "$dir" "was not ready after $_kafka_wait_seconds s" || return
    fi
    sleep 0.2
  done
}

# Both return once the process is gone, and succeed if none was running.
kafka_stop() { _kafka_end TERM "$1"; }
kafka_kill() { _kafka_end KILL "$1"; }

kafka_restart() { kafka_stop "$1" && kafka_start "$@"; }

# _kafka_configure DIR [PROPERTIES [JVM_OPTION...]]
_kafka_configure() {
  local dir=$1 extra ports broker controller
  if (($# > 1)); then
    # Read first, since the caller's file may be the one written here.
    extra=$(cat "$2") || return
    printf '%s\n' "$extra" >"$dir/extra.properties"
    printf '%s\n' "${@:3}" >"$dir/jvm.options"
  fi
  touch "$dir/extra.properties" "$dir/jvm.options" "$dir/broker.log" || return
  if [[ ! -f $dir/ports ]]; then
    ports=$(_kafka_free_ports) || return
    echo "$ports" >"$dir/ports"
  fi
  read -r broker controller <"$dir/ports"
  echo "127.0.0.1:$broker" >"$dir/bootstrap"

  cat - "$dir/extra.properties" >"$dir/server.properties" <<END
process.roles=broker,controller
node.id=1
listeners=PLAINTEXT://127.0.0.1:$broker,CONTROLLER://127.0.0.1:$controller
advertised.listeners=PLAINTEXT://127.0.0.1:$broker,CONTROLLER://127.0.0.1:$controller
listener.security.protocol.map=PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT
controller.listener.names=CONTROLLER
controller.quorum.voters=1@127.0.0.1:$controller
log.dirs=$dir/data
auto.create.topics.enable=false

offsets.topic.num.partitions=1
offsets.topic.replication.factor=1
transaction.state.log.num.partitions=1
transaction.state.log.replication.factor=1
transaction.state.log.min.isr=1
share.coordinator.state.topic.num.partitions=1
share.coordinator.state.topic.replication.factor=1
share.coordinator.state.topic.min.isr=1
rlmm.config.remote.log.metadata.topic.num.partitions=1
rlmm.config.remote.log.metadata.topic.replication.factor=1
rlmm.config.remote.log.metadata.topic.min.isr=1

# Starting and stopping each take a few heartbeats.
broker.heartbeat.interval.ms=250
group.initial.rebalance.delay.ms=0
# The default would take a quarter of the heap.
log.cleaner.dedupe.buffer.size=4194304

END
}

# From below the ephemeral range, where no outgoing connection can take one during a restart.
_kafka_free_ports() {
  python3 - <<'END'
import random, socket, sys

free = []
for port in random.sample(range(20000, 32000), 200):
    with socket.socket() as probe:
        try:
            probe.bind(("127.0.0.1", port))
        except OSError:
            continue
    free.append(port)
    if len(free) == 2:
        print(*free)
        sys.exit()
sys.exit("error: found no free ports on 127.0.0.1")
END
}

_kafka_count_starts() { grep -ac 'Kafka Server started' "$1/broker.log" || true; }

# Goes by the command line, so that neither a zombie nor a reused process id counts.
_kafka_running() {
  [[ -f $1/pid && $(ps -ww -o args= -p "$(<"$1/pid")") == *" kafka.Kafka "*/server.properties ]]
}

# _kafka_end SIGNAL DIR
_kafka_end() {
  local signal=$1 dir=$2 deadline=$((SECONDS + _kafka_wait_seconds))
  if _kafka_running "$dir"; then kill "-$signal" "$(<"$dir/pid")"; fi
  while _kafka_running "$dir"; do
    if ((SECONDS > deadline)); then
      kill -KILL "$(<"$dir/pid")"
      _kafka_fail "$dir" "did not stop in $_kafka_wait_seconds s and was killed" || return
    fi
    sleep 0.1
  done
  rm -f "$dir/pid"
}

_kafka_require() {
  local program
  for program; do
    command -v "$program" >/dev/null && continue
    echo "error: the test broker needs $program on PATH" >&2
    return 1
  done
}

_kafka_fail() {
  echo "error: the broker in $1 $2. Its log ends:" >&2
  tail -n 40 "$1/broker.log" >&2
  return 1
}

if [[ ${BASH_SOURCE[0]} == "$0" ]]; then
  set -euo pipefail
  case ${1:-}:$# in
    classpath:1 | stop:2 | kill:2) "kafka_$1" "${@:2}" ;;
    -h:1 | --help:1) _kafka_usage ;;
    *)
      if [[ $# -ge 2 && ($1 == start || $1 == restart) ]]; then
        "kafka_$1" "${@:2}"
      else
        _kafka_usage >&2
        exit 2
      fi
      ;;
  esac
fi
