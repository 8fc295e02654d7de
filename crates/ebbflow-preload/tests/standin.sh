# The preload library's tests on the stand-in, for scripts/test-c. Source it after common.sh.
preload_tests=$PWD/crates/ebbflow-preload/tests

build_preload_tests() {
  build cc no-cuda -std=gnu2x "$preload_tests/no_cuda.c"
  build cc preload.o -c "$preload_tests/preload.c"
  build cc ipc.o -std=gnu2x -c "$preload_tests/ipc.c"
}

preloaded() {
  LD_LIBRARY_PATH=$work/more:$LD_LIBRARY_PATH check "$prefix/bin/ebbflow" run --preload --limit 64MiB "$@"
}

# Checks that `ebbflow run --preload` exits with the status $1.
refuses() {
  check sh -c '"$@" 2>/dev/null; [ $? -eq "$0" ]' "$1" "$prefix/bin/ebbflow" run --preload "${@:2}"
}

# Needs the stand-in in $prefix/lib.
run_preload_tests() {
  local name library=$prefix/lib/libebbflow_preload.so
  mkdir "$work/more"
  cp "$prefix/lib/libcuda.so.1" "$work/more/libstandin.so"
  build cc more/libcuda.so.1 -std=gnu2x -shared -fPIC "$preload_tests/more_driver.c" -L"$work/more" -lstandin \
    -Wl,-soname,libcuda.so.1,-Bsymbolic-functions
  finish
  for name in preload ipc; do
    build cc $name "$work/$name.o" "$work/more/libcuda.so.1" -L"$work/more" -lstandin -lebbflow
  done
  finish

  for name in routes plain ordered pools captures pointers peers pool_peers leaving cnmem failures \
    handed_over another_gpus_stream in_a_tag peer_resets \
    reset unseen_reset last_release release_beside_c reset_with_survivor reset_beside_c; do
    preloaded "$work/preload" $name
  done
  for name in routes ordered pointers reset; do
    EBBFLOW_CONF=mode=chunks preloaded "$work/preload" $name
    EBBFLOW_CONF=mode=off preloaded "$work/preload" $name
  done
  EBBFLOW_CONF=mode=chunks preloaded "$work/preload" reset_with_survivor
  EBBFLOW_CONF=idle_after=4ms preloaded "$work/preload" reset
  EBBFLOW_CONF=idle_after=4ms preloaded "$work/preload" idle_after_last_release
  EBBFLOW_CONF=max_idle=0 preloaded "$work/preload" idle_after_last_release
  EBBFLOW_STANDIN_MEMORY=$((64 << 20)) preloaded "$work/preload" full_card
  preloaded --overflow 32MiB -- "$work/preload" overflow
  for name in blocks pages foreign peer reset failures; do
    preloaded "$work/ipc" $name
  done
  for name in peer failures; do
    EBBFLOW_CONF=mode=chunks preloaded "$work/ipc" $name
  done
  EBBFLOW_CONF=mode=off preloaded "$work/ipc" peer
  preloaded --overflow 32MiB -- "$work/ipc" overflow
  preloaded --record "$work/a,b.csv" -- sh -c '"$0" routes' "$work/preload"
  check test "$(grep -c ',allocate,' "$work/a,b.csv")" -eq 4
  TF_GPU_ALLOCATOR=mine preloaded sh -c '[ "$TF_GPU_ALLOCATOR $XLA_PYTHON_CLIENT_ALLOCATOR" = "mine cuda_async" ]'
  refuses 2 --limit 1,mode=off true
  refuses 2 --limit much true
  refuses 2 --record "$work/a,b.csv" cat "$work/a,b.csv"
  refuses 127 "$work/missing"

  "$work/no-cuda" >"$work/alone"
  LD_PRELOAD=$library "$work/no-cuda" >"$work/beside" || failed+=(no-cuda)
  check test "$(grep -vxFf "$work/alone" "$work/beside")" = "$library"
}
