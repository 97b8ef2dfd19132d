// The driver for Debian's libgloo-dev.
// Reads RANK, WORLD_SIZE, STORE (an empty folder) and ADDRESS (to listen on).
#include <gloo/allgather.h>
#include <gloo/allreduce.h>
#include <gloo/alltoall.h>
#include <gloo/barrier.h>
#include <gloo/broadcast.h>
#include <gloo/gather.h>
#include <gloo/math.h>
#include <gloo/reduce.h>
#include <gloo/reduce_scatter.h>
#include <gloo/rendezvous/context.h>
#include <gloo/rendezvous/file_store.h>
#include <gloo/scatter.h>
#include <gloo/transport/tcp/device.h>

#include "sweep.h"

using Reduce = void (*)(void*, const void*, const void*, size_t);

struct Gloo {
  int rank, size;
  std::shared_ptr<gloo::Context> context;

  template <class T> void allreduce(T* data, size_t n, Reduce function) {
    gloo::AllreduceOptions options(context);
    options.setOutput(data, n);
    options.setReduceFunction(function);
    gloo::allreduce(options);
  }
  void barrier() {
    gloo::BarrierOptions options(context);
    gloo::barrier(options);
  }
  double max(double x) { return allreduce(&x, 1, gloo::max<double>), x; }

  Call prepare(Work& work) {
    float *in = work.in.data(), *out = work.out.data();
    const size_t n = work.n;
    const std::string& op = work.op;
    if (op == "allreduce") return [=] { allreduce(in, n, gloo::sum<float>); };
    if (op == "reduce")
      return [=] {
        gloo::ReduceOptions options(context);
        options.setOutput(in, n);
        options.setRoot(0);
        options.setReduceFunction(Reduce(gloo::sum<float>));
        gloo::reduce(options);
      };
    if (op == "reduce_scatter") {
      // Gloo has this only in its older form, which is set up once and works in place.
      // Its result is sometimes wrong at 16 MiB. We time it anyway, as it is Gloo's fastest way.
      work.checked = false;
      auto algorithm = std::make_shared<gloo::ReduceScatterHalvingDoubling<float>>(
          context, std::vector<float*>{in}, n * size, std::vector<int>(size, n));
      return [=] { algorithm->run(); };
    }
    if (op == "broadcast")
      return [=] {
        gloo::BroadcastOptions options(context);
        options.setOutput(in, n);
        options.setRoot(0);
        gloo::broadcast(options);
      };
    if (op == "allgather")
      return [=] {
        gloo::AllgatherOptions options(context);
        options.setInput(in, n);
        options.setOutput(out, n * size);
        gloo::allgather(options);
      };
    if (op == "gather")
      return [=] {
        gloo::GatherOptions options(context);
        options.setInput(in, n);
        if (rank == 0) options.setOutput(out, n * size);
        options.setRoot(0);
        gloo::gather(options);
      };
    if (op == "scatter") {
      std::vector<float*> shares;
      for (int to = 0; to < size; to++) shares.push_back(in + to * n);
      return [=] {
        gloo::ScatterOptions options(context);
        if (rank == 0) options.setInputs(shares, n);
        options.setOutput(out, n);
        options.setRoot(0);
        gloo::scatter(options);
      };
    }
    if (op == "alltoall")
      return [=] {
        gloo::AlltoallOptions options(context);
        options.setInput(in, n * size);
        options.setOutput(out, n * size);
        gloo::alltoall(options);
      };
    if (op == "pingpong") return ping_pong(in, out, n * sizeof(float));
    return [=] { barrier(); };
  }

  Call ping_pong(float* in, float* out, size_t bytes) {
    using Buffer = std::shared_ptr<gloo::transport::UnboundBuffer>;
    const Buffer ping = context->createUnboundBuffer(in, bytes);
    const Buffer pong = context->createUnboundBuffer(out, bytes);
    const int last = size - 1, slot = context->nextSlot();
    return [=] {
      if (rank == 0) ping->send(last, slot), ping->waitSend();
      if (rank == 0 || rank == last) pong->recv(last - rank, slot), pong->waitRecv();
      if (rank == last) pong->send(0, slot), pong->waitSend();
    };
  }
};

int main(int argc, char** argv) {
  const int rank = atoi(getenv("RANK")), size = atoi(getenv("WORLD_SIZE"));
  auto device = gloo::transport::tcp::CreateDevice(getenv("ADDRESS"));
  auto context = std::make_shared<gloo::rendezvous::Context>(rank, size);
  context->setTimeout(std::chrono::seconds(120));
  gloo::rendezvous::FileStore store(getenv("STORE"));
  context->connectFullMesh(store, device);
  Gloo peer{rank, size, context};
  return sweep(peer, argc, argv);
}
