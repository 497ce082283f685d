# shellcheck shell=bash
# Throwaway object stores on loopback, for test scripts to source:
#
#   source localstack/servers.sh
#   trap servers_stop EXIT
#   aws_test_environment
#   localstack_start "$work/localstack"
#
# LocalStack runs from a Python environment, not a container, so that machines with and without
# Docker test the same thing. Each server starts with an empty bucket named `segue-test`.

_servers_home=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
_servers_cache=${XDG_CACHE_HOME:-$HOME/.cache}/segue
_servers_minio_package='minio-server=2025.01.20.14.49.07'
_servers_azurite_package=azurite@3.37.0
# Only servers that this shell started are stopped, whatever the environment names.
_servers_localstack_pid=
_servers_minio_pid=
_servers_azurite_pid=

# Replaces the user's AWS settings with dummies, so that no test can reach a real account.
aws_test_environment() {
  unset "${!AWS_@}"
  export AWS_ACCESS_KEY_ID=test AWS_SECRET_ACCESS_KEY=test AWS_REGION=us-east-1
  export AWS_EC2_METADATA_DISABLED=true
  export AWS_CONFIG_FILE=/dev/null AWS_SHARED_CREDENTIALS_FILE=/dev/null
  local direct=${NO_PROXY:-${no_proxy:-}}
  export NO_PROXY=127.0.0.1${direct:+,$direct}
  export no_proxy=$NO_PROXY
}

# localstack_start DIR: starts S3 and STS with their files in DIR. Exports SEGUE_TEST_LOCALSTACK
# (the endpoint), SEGUE_TEST_LOCALSTACK_PID and SEGUE_TEST_LOCALSTACK_LOG (a line per request).
localstack_start() {
  local dir venv=$_servers_cache/localstack port listen server
  _servers_install "$venv" "$(cksum <"$_servers_home/requirements.txt") $(python3 -VV)" \
    _servers_install_localstack || return
  mkdir -p "$1/tmp" && dir=$(cd "$1" && pwd) && port=$(_servers_free_port) || return

  # Given 127.0.0.1, the default server binds every interface; it honours the IPv6 spelling.
  # Hypercorn honours the plain one, and stands in where there are no IPv6 sockets.
  if python3 -c 'import socket; socket.socket(socket.AF_INET6).bind(("::ffff:127.0.0.1", 0))' \
    2>/dev/null; then
    listen="[::ffff:127.0.0.1]:$port" server=twisted
  else
    listen=127.0.0.1:$port server=hypercorn
  fi

  # The settings from DNS_ADDRESS on keep it from serving DNS and from calling out.
  env -i PATH="$venv/bin:/usr/bin:/bin" HOME="$dir" TEMP="$dir/tmp" FILESYSTEM_ROOT="$dir" \
    PYTHONUNBUFFERED=1 SERVICES=s3,sts EAGER_SERVICE_LOADING=1 OVERRIDE_IN_DOCKER=0 \
    GATEWAY_LISTEN="$listen" GATEWAY_SERVER="$server" LOCALSTACK_HOST="localhost:$port" \
    DNS_ADDRESS=0 DISABLE_EVENTS=1 SKIP_SSL_CERT_DOWNLOAD=1 API_ENDPOINT=disabled:// \
    RES_OPTIONS=attempts:0 AWS_EC2_METADATA_DISABLED=true \
    "$venv/bin/python" -P -m localstack.runtime.main </dev/null >"$dir/localstack.log" 2>&1 &
  _servers_localstack_pid=$!
  export SEGUE_TEST_LOCALSTACK=http://127.0.0.1:$port
  export SEGUE_TEST_LOCALSTACK_PID=$_servers_localstack_pid
  export SEGUE_TEST_LOCALSTACK_LOG=$dir/localstack.log

  _servers_await LocalStack "$_servers_localstack_pid" "$SEGUE_TEST_LOCALSTACK_LOG" \
    "$SEGUE_TEST_LOCALSTACK/_localstack/health" &&
    _servers_create_bucket "$SEGUE_TEST_LOCALSTACK" test:test
}

# An outage in which connections are accepted and never answered. The objects survive it.
localstack_pause() { kill -STOP "$SEGUE_TEST_LOCALSTACK_PID"; }
localstack_resume() { kill -CONT "$SEGUE_TEST_LOCALSTACK_PID"; }

localstack_stop() {
  _servers_kill "$_servers_localstack_pid"
  _servers_localstack_pid=
}

# minio_start DIR: starts MinIO, which unlike LocalStack checks signatures, with its files in DIR.
# Exports SEGUE_TEST_MINIO (the endpoint). Its user is `segue-test`, password `segue-test-secret`.
minio_start() {
  local dir minio port
  if ! minio=$(command -v minio); then
    _servers_install "$_servers_cache/minio" "$_servers_minio_package" _servers_install_minio ||
      return
    minio=$_servers_cache/minio/bin/minio
  fi
  mkdir -p "$1/data" && dir=$(cd "$1" && pwd) && port=$(_servers_free_port) || return

  env -i PATH="$PATH" HOME="$dir" MINIO_BROWSER=off MINIO_UPDATE=off \
    MINIO_ROOT_USER=segue-test MINIO_ROOT_PASSWORD=segue-test-secret \
    "$minio" server --address "127.0.0.1:$port" "$dir/data" </dev/null >"$dir/minio.log" 2>&1 &
  _servers_minio_pid=$!
  export SEGUE_TEST_MINIO=http://127.0.0.1:$port

  # `live` and `ready` answer 200 before it can take a write.
  _servers_await MinIO "$_servers_minio_pid" "$dir/minio.log" \
    "$SEGUE_TEST_MINIO/minio/health/cluster" &&
    _servers_create_bucket "$SEGUE_TEST_MINIO" segue-test:segue-test-secret
}

minio_stop() {
  _servers_kill "$_servers_minio_pid"
  _servers_minio_pid=
}

# azurite_start DIR: starts Azure's emulator, which checks signatures, with its log in DIR. Exports
# SEGUE_TEST_AZURITE (the server). Its account is `segue`, whose key is `segue-test-secret` in base 64.
azurite_start() {
  local dir home=$_servers_cache/azurite port key
  _servers_install "$home" "$_servers_azurite_package" _servers_install_azurite || return
  mkdir -p "$1" && dir=$(cd "$1" && pwd) && port=$(_servers_free_port) || return
  key=$(printf segue-test-secret | base64)

  env -i -C "$dir" PATH="$home/node/bin:$PATH" HOME="$dir" AZURITE_ACCOUNTS="segue:$key" \
    "$home/node_modules/.bin/azurite-blob" --blobHost 127.0.0.1 --blobPort "$port" --silent \
    --inMemoryPersistence --skipApiVersionCheck --disableTelemetry </dev/null >"$dir/azurite.log" 2>&1 &
  _servers_azurite_pid=$!
  export SEGUE_TEST_AZURITE=http://127.0.0.1:$port

  local version=2023-11-03 date signature
  date=$(LC_ALL=C date -u '+%a, %d %b %Y %H:%M:%S GMT')
  signature=$(printf 'PUT\n\n\n\n\n\n\n\n\n\n\n\nx-ms-date:%s\nx-ms-version:%s\n%s\nrestype:container' \
    "$date" "$version" /segue/segue/segue-test | openssl dgst -sha256 -hmac segue-test-secret -binary | base64)
  _servers_await Azurite "$_servers_azurite_pid" "$dir/azurite.log" --request PUT \
    --header "x-ms-date: $date" --header "x-ms-version: $version" --header 'Content-Length: 0' \
    --header "Authorization: SharedKey segue:$signature" \
    "$SEGUE_TEST_AZURITE/segue/segue-test?restype=container"
}

servers_stop() {
  localstack_stop
  minio_stop
  _servers_kill "$_servers_azurite_pid"
  _servers_azurite_pid=
}

# _servers_install DIR PINS INSTALLER: runs `INSTALLER DIR` unless DIR was installed from PINS.
_servers_install() {
  local dir=$1 pins=$2 installer=$3
  mkdir -p "$_servers_cache" || return
  (
    # Checkouts share the cache.
    if command -v flock >/dev/null; then flock 9; fi
    if [[ -f $dir/.pins && $(<"$dir/.pins") == "$pins" ]]; then exit 0; fi
    rm -rf "$dir" && "$installer" "$dir" >&2 && echo "$pins" >"$dir/.pins"
  ) 9>"$dir.lock"
}

_servers_install_localstack() {
  if ! python3 -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
    echo "error: LocalStack needs Python 3.11 or later as python3"
    return 1
  fi
  echo "Installing LocalStack in $1"
  python3 -m venv "$1" &&
    "$1/bin/python" -m pip install --quiet --no-deps -r "$_servers_home/requirements.txt"
}

_servers_install_minio() {
  if ! command -v micromamba >/dev/null; then
    echo "error: the signing tests need MinIO: put minio on PATH, or micromamba to install it"
    return 1
  fi
  echo "Installing MinIO in $1"
  micromamba create --quiet --yes --prefix "$1" --override-channels --channel conda-forge \
    "$_servers_minio_package"
}

_servers_install_azurite() {
  echo "Installing Azurite in $1"
  mkdir -p "$1" || return
  if ! command -v npm >/dev/null; then
    if ! command -v micromamba >/dev/null; then
      echo "error: Azurite needs Node.js: put npm on PATH, or micromamba to install it"
      return 1
    fi
    micromamba create --quiet --yes --prefix "$1/node" --override-channels --channel conda-forge \
      nodejs=22 || return
  fi
  PATH=$1/node/bin:$PATH npm install --prefix "$1" --ignore-scripts --no-audit --no-fund \
    --no-update-notifier --loglevel error "$_servers_azurite_package"
}

_servers_free_port() {
  python3 -c 'import socket; s = socket.socket(); s.bind(("127.0.0.1", 0)); print(s.getsockname()[1])'
}

_servers_curl() {
  curl --disable --silent --fail --noproxy '*' --max-time 30 --output /dev/null "$@"
}

# _servers_await NAME PID LOG CURL_ARGUMENT...
_servers_await() {
  local name=$1 pid=$2 log=$3 limit=180 start=$SECONDS problem
  until _servers_curl "${@:4}"; do
    if ! kill -0 "$pid" 2>/dev/null; then
      problem="exited while starting"
    elif ((SECONDS - start > limit)); then
      problem="was not ready after $limit s"
    else
      sleep 0.2
      continue
    fi
    echo "error: $name $problem. Its log ends:" >&2
    tail -n 40 "$log" >&2
    return 1
  done
}

# _servers_create_bucket ENDPOINT USER:PASSWORD
_servers_create_bucket() {
  # Before version 8, curl does not add the payload header that S3 requires.
  _servers_curl --show-error --request PUT --aws-sigv4 aws:amz:us-east-1:s3 --user "$2" \
    --header 'x-amz-content-sha256: UNSIGNED-PAYLOAD' "$1/segue-test" && return
  echo "error: could not create the bucket segue-test at $1" >&2
  return 1
}

# SIGKILL, because there is nothing to save and it also ends a paused server.
_servers_kill() {
  [[ -n $1 ]] || return 0
  { kill -KILL "$1" && wait "$1"; } 2>/dev/null || true
}
