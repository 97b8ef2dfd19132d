// The driver for any MPI.
#define OMPI_SKIP_MPICXX
#define MPICH_SKIP_MPICXX
#include <mpi.h>

#include "sweep.h"

struct Mpi {
  int rank, size;
  void barrier() { MPI_Barrier(MPI_COMM_WORLD); }
  double max(double x) {
    MPI_Allreduce(MPI_IN_PLACE, &x, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    return x;
  }
  Call prepare(Work& work) {
    float *in = work.in.data(), *out = work.out.data();
    const int n = work.n, last = size - 1;
    const MPI_Comm all = MPI_COMM_WORLD;
    const MPI_Datatype f32 = MPI_FLOAT;
    const std::string& op = work.op;
    if (op == "allreduce") return [=] { MPI_Allreduce(MPI_IN_PLACE, in, n, f32, MPI_SUM, all); };
    if (op == "reduce" && rank == 0)
      return [=] { MPI_Reduce(MPI_IN_PLACE, in, n, f32, MPI_SUM, 0, all); };
    if (op == "reduce") return [=] { MPI_Reduce(in, nullptr, n, f32, MPI_SUM, 0, all); };
    if (op == "reduce_scatter")
      return [=] { MPI_Reduce_scatter_block(in, out, n, f32, MPI_SUM, all); };
    if (op == "broadcast") return [=] { MPI_Bcast(in, n, f32, 0, all); };
    if (op == "allgather") return [=] { MPI_Allgather(in, n, f32, out, n, f32, all); };
    if (op == "gather") return [=] { MPI_Gather(in, n, f32, out, n, f32, 0, all); };
    if (op == "scatter") return [=] { MPI_Scatter(in, n, f32, out, n, f32, 0, all); };
    if (op == "alltoall") return [=] { MPI_Alltoall(in, n, f32, out, n, f32, all); };
    if (op == "pingpong")
      return [=] {
        if (rank == 0) MPI_Send(in, n, f32, last, 0, all);
        if (rank == 0 || rank == last) MPI_Recv(out, n, f32, last - rank, 0, all, MPI_STATUS_IGNORE);
        if (rank == last) MPI_Send(out, n, f32, 0, 0, all);
      };
    return [=] { MPI_Barrier(all); };
  }
};

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  Mpi mpi;
  MPI_Comm_rank(MPI_COMM_WORLD, &mpi.rank);
  MPI_Comm_size(MPI_COMM_WORLD, &mpi.size);
  const int status = sweep(mpi, argc, argv);
  MPI_Finalize();
  return status;
}
