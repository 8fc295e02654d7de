# What scripts/test-c and scripts/gpu-test-c share. Source it from the repository's root, with $prefix set.
tests=$PWD/crates/ebbflow-c/tests
cnmem_tests=$PWD/crates/ebbflow-cnmem/tests
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
export LD_LIBRARY_PATH=$prefix/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
unset EBBFLOW_CONF

# Runs a command in the background, until `finish`.
started=()
start() {
  "$@" &
  started+=($!)
}

finish() {
  local id status=0
  for id in "${started[@]}"; do wait "$id" || status=1; done
  started=()
  return $status
}

# Starts building the program $2 with the compiler $1, from the sources and flags that follow.
build() {
  start "$1" -g -Wall -Wextra -Werror -pthread -I"$prefix/include" -L"$prefix/lib" -o "$work/$2" "${@:3}" -ldl
}

# Runs a command, and notes it if it fails.
failed=()
check() {
  echo "${*//$work\//}"
  timeout 120 "$@" || failed+=("${*//$work\//}")
}

# These need the CUDA driver and no toolkit.
build_driver_tests() {
  build cc api "$tests/api.c" -lebbflow
  build cc cuda "$tests/cuda.c" -lebbflow
  build c++ process "$tests/process.cpp" -lebbflow
  build c++ caffe "$tests/caffe.cpp" -lebbflow
  build c++ caffe-in-tree -I"$tests/tree" "$tests/caffe.cpp" -lebbflow
  build cc cnmem "$cnmem_tests/cnmem.c" -lcnmem
}

# $1 is how many times a process leaves with work queued, in each of two ways.
run_driver_tests() {
  check "$work/api" cuda:0
  check "$work/cuda"
  check "$work/process" cuda:0 "$1"
  check "$work/caffe" gpu
  check "$work/caffe-in-tree" gpu
  check "$work/cnmem" gpu
}

report() {
  [ ${#failed[@]} -eq 0 ] || { printf 'failed: %s\n' "${failed[@]}" >&2; exit 1; }
  echo "$1"
}
