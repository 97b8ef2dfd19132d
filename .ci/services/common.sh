# shellcheck shell=bash
# Sourced by the scripts in this folder: a scratch folder, and servers that end with the script.

cache=${XDG_CACHE_HOME:-$HOME/.cache}
work=$(mktemp -d)
servers=()

stop_servers() {
  if ((${#servers[@]} > 0)); then
    kill "${servers[@]}" 2> /dev/null || true
  fi
  wait
  rm -rf "$work"
}
trap stop_servers EXIT
trap 'exit 1' INT TERM

# start COMMAND...: runs a server in the background, with its output in the log.
start() {
  "$@" &>> "$work/log" &
  servers+=($!)
}

# await COMMAND...: repeats a check until it passes. Fails if a server ends, or after ten minutes.
await() {
  local server deadline=$((SECONDS + 600))
  until "$@" &> /dev/null; do
    for server in "${servers[@]}"; do
      kill -0 "$server" 2> /dev/null || deadline=0
    done
    if ((SECONDS >= deadline)); then
      echo "$0: gave up waiting for: $*" >&2
      tail -n 50 "$work/log" >&2
      exit 1
    fi
    sleep 0.2
  done
}

# require_free PORT...: a server that someone else started must not pass for ours.
require_free() {
  local port
  for port; do
    if (: < "/dev/tcp/127.0.0.1/$port") 2> /dev/null; then
      echo "$0: port $port is in use" >&2
      exit 1
    fi
  done
}

# serve: reports success, and runs until a server ends or a signal comes.
serve() {
  echo "ready: $(basename "$0")"
  wait -n
}

fetch() {
  curl --silent --show-error --fail --noproxy '*' --max-time 10 "$@"
}

# install_tool NAME: puts a tool of .ci/install on the PATH.
install_tool() {
  "$(dirname "${BASH_SOURCE[0]}")/../install" "$1"
  PATH=$cache/$1/bin:$PATH
}
