// The timing method that every driver shares.
// Arguments: OP BYTES...   Output, from rank 0: one "op bytes microseconds" line a size.
// Where an operation shares a buffer among the ranks, BYTES is the size of one share.
#pragma once
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <string>
#include <vector>

inline double now_us() {
  using namespace std::chrono;
  return duration<double, std::micro>(steady_clock::now().time_since_epoch()).count();
}

// One operation at one size. Every input element is the rank plus one, and the root is rank 0.
struct Work {
  std::string op;
  size_t n;
  std::vector<float> in, out;
  bool checked = true;

  Work(const std::string& op, size_t n, int rank, int size) : op(op), n(n) {
    const bool sends_shares = op == "scatter" || op == "reduce_scatter" || op == "alltoall";
    const bool in_place = op == "allreduce" || op == "reduce" || op == "broadcast";
    in.assign(sends_shares ? n * size : n, rank + 1);
    out.assign(in_place ? 0 : gathers() ? n * size : n, 0);
  }

  bool gathers() const { return op == "allgather" || op == "gather" || op == "alltoall"; }

  // After one call.
  bool is_right(int rank, int size) const {
    if (!checked || op == "barrier" || (rank != 0 && (op == "reduce" || op == "gather"))) return true;
    if (op == "pingpong" && rank != 0 && rank != size - 1) return true;
    const bool reduces = op.find("reduce") != std::string::npos;
    const std::vector<float>& result = out.empty() ? in : out;
    for (size_t i = 0; i < (gathers() ? n * size : n); i++)
      if (result[i] != (reduces ? size * (size + 1) / 2 : gathers() ? i / n + 1 : 1)) return false;
    return true;
  }
};

using Call = std::function<void()>;

// Peer offers rank, size, barrier(), max(double), and prepare(Work&), which gives a Call.
template <class Peer> int sweep(Peer& peer, int argc, char** argv) {
  const std::string op = argv[1];
  for (int arg = 2; arg < argc; arg++) {
    const size_t bytes = strtoull(argv[arg], nullptr, 10);
    Work work(op, bytes / sizeof(float), peer.rank, peer.size);
    const Call call = peer.prepare(work);
    call();
    if (peer.max(!work.is_right(peer.rank, peer.size)) > 0) {
      fprintf(stderr, "wrong result of %s at %zu bytes\n", op.c_str(), bytes);
      return 1;
    }
    std::fill(work.in.begin(), work.in.end(), 0.0f);

    auto batch = [&](int calls) {
      peer.barrier();
      const double start = now_us();
      for (int i = 0; i < calls; i++) call();
      return peer.max((now_us() - start) / calls);
    };
    const int calls = std::clamp(20000.0 / batch(3), 1.0, 20000.0);  // about 20 ms a batch
    std::vector<double> times;
    for (int i = 0; i < 9; i++) times.push_back(batch(calls));
    std::sort(times.begin(), times.end());
    const int ways = op == "pingpong" ? 2 : 1;
    if (peer.rank == 0) printf("%s %zu %.3f\n", op.c_str(), bytes, times[4] / ways);
    fflush(stdout);
  }
  peer.barrier();
  return 0;
}
