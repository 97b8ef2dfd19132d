"""What a program sees of Gloo besides the values: torch's dispatcher, timeouts, signals and shutdown."""

import json
import logging
import logging.handlers
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from datetime import timedelta
from typing import Any

import numpy as np
import pytest
import torch
import torch.distributed as dist
from conftest import HANG, Job
from torch import tensor
from torch.distributed._functional_collectives import allow_inflight_collective_as_graph_input_ctx
from torch.distributed.tensor.debug import CommDebugMode
from torch.nn.parallel import DistributedDataParallel
from torch_support import IS_NEW, assert_trains, gloo_is_running, model, needs_backends, same, total, world

import allhands.torch
from allhands.torch import Error

SHORT = timedelta(seconds=0.3)


def test_wait_tensor_waits_for_a_started_call(job: Job) -> None:
    def body(rank: int) -> None:
        with allow_inflight_collective_as_graph_input_ctx():
            time.sleep(0.3 * rank)
            work = dist.all_reduce(data := torch.ones(1), async_op=True)
            assert torch.ops._c10d_functional.wait_tensor(data).item() == 2
            work.wait()

    world(job, 2, body)


def test_compiled_ddp_trains(job: Job) -> None:
    def body(rank: int) -> None:
        assert_trains(torch.compile(DistributedDataParallel(model()), backend="aot_eager"), rank)
        compiled = [code.co_filename for seen in torch._dynamo.convert_frame.input_codes.seen if (code := seen())]
        ours = [path for path in compiled if path.startswith(os.path.dirname(allhands.__file__))]
        assert compiled and (not ours or torch.__version__ < "2.7"), "Dynamo has tried to compile the backend"

    world(job, 2, body)


@pytest.mark.parametrize("hook", ["ALLREDUCE", "FP16_COMPRESS"])
def test_ddps_built_in_hooks_train(job: Job, hook: str) -> None:
    def body(rank: int) -> None:
        parallel = DistributedDataParallel(model())
        parallel._register_builtin_comm_hook(getattr(dist.BuiltinCommHookType, hook))
        assert_trains(parallel, rank, 1e-2)

    world(job, 2, body)


def test_a_dispatch_mode_counts_a_call_or_is_refused(job: Job) -> None:
    def body(rank: int) -> None:
        with CommDebugMode() as mode:
            if not IS_NEW:
                with pytest.raises(Error, match="CommDebugMode cannot see"):
                    total()
                return
            total()
        assert mode.get_total_counts() == 1

    world(job, 2, body)


def test_the_profiler_shows_a_started_call_until_it_ends(job: Job) -> None:
    def body(rank: int) -> None:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            if rank == 1:
                job.await_mark("started")
            work = dist.broadcast(torch.ones(1), 1, async_op=True)
            with torch.profiler.record_function("meanwhile"):
                pass
            job.mark("started")
            work.wait()
            total()
            (dist.recv if rank else dist.send)(torch.ones(1), 1 - rank)
        spans = {event.name: event.time_range for event in profile.events()}
        assert {"allhands:all_reduce", "allhands:recv" if rank else "allhands:send"} <= spans.keys()
        assert rank == 1 or spans["allhands:broadcast"].end >= spans["meanwhile"].end

    world(job, 2, body)


def test_the_debug_level_detail_compares_shapes_with_no_gloo(job: Job) -> None:
    def body(rank: int) -> None:
        dist.set_debug_level(dist.DebugLevel.DETAIL)
        dist.init_process_group("allhands", f"file://{job.store}", world_size=2, rank=rank)
        assert total(dist.new_group()) == 2 and not gloo_is_running()
        with pytest.raises(RuntimeError, match="[sS]hape"):
            dist.all_reduce(torch.ones(2 + rank, 3 - rank))
        job.await_formed(rank, 2)

    job.fork(2, body)


def test_a_root_never_writes_its_input(job: Job) -> None:
    def body(rank: int) -> None:
        np.save(path := job.folder / f"{rank}.npy", np.arange(6.0).reshape(2, 3) * (1 - rank))
        for view in (torch.t, torch.detach):
            data = view(torch.from_numpy(np.load(path, mmap_mode="c" if rank else "r")))
            dist.broadcast(data, 0)
            same(data, view(torch.arange(6.0).view(2, 3)))
            dist.reduce(data, 1)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("warnings.showwarning", lambda *_: None)  # Torch warns of the read-only array.
        world(job, 2, body)


@pytest.mark.parametrize("async_op", [False, True])
def test_the_mean_of_integers_is_truncated(job: Job, async_op: bool) -> None:
    def body(rank: int) -> None:
        def mean(function: Any, *arguments: Any) -> None:
            work = function(*arguments, op=dist.ReduceOp.AVG, async_op=async_op)
            assert work is None or work.wait() is not False

        mean(dist.all_reduce, data := tensor([3 + rank, -3 - rank, 2**60 + 2 * rank]))
        assert data.tolist() == [3, -3, 2**60 + 1]
        mean(dist.reduce, data := tensor([3 + 2 * rank], dtype=torch.int32), 1)
        assert data.item() == (4 if rank else 3)
        mean(dist.reduce_scatter_tensor, data := tensor([0]), tensor([1, 6]) + rank)
        assert data.item() == (6 if rank else 1)

    world(job, 2, body)


def test_a_receive_of_another_length_is_an_error(job: Job) -> None:
    def body(rank: int) -> None:
        for sent, room in [(torch.ones(3), torch.ones(5)), (torch.ones(4).half(), torch.ones(4))]:
            if rank == 0:
                dist.send(sent, 1)
                continue
            with pytest.raises(Error, match=f"rank 0 sent {sent.nbytes} bytes .* has {room.nbytes}"):
                dist.recv(room, 0)
        dist.barrier()

    world(job, 2, body)


def test_a_short_message_can_be_received_before_a_very_long_one(job: Job) -> None:
    def body(rank: int) -> None:
        messages = [torch.full([length], 1 - rank, dtype=torch.uint8) for length in (70 << 20, 1)]
        if rank == 0:
            assert all(work.wait() for work in [dist.isend(data, 1, tag=tag) for tag, data in enumerate(messages)])
        else:
            for tag in (1, 0):
                dist.recv(messages[tag], 0, tag=tag)
        assert all(data.all() for data in messages)

    world(job, 2, body)


def test_a_handle_has_all_of_gloos_methods(job: Job) -> None:
    def body(rank: int) -> None:
        group: Any = dist.group.WORLD
        options = dist.AllreduceOptions()
        if hasattr(options, "asyncOp"):
            options.asyncOp = False
        blocking = group.allreduce([torch.ones(1)], options)
        same(blocking.get_future().wait()[0], [2])
        assert blocking.get_future_result().wait() == 0
        started: Any = dist.all_reduce(torch.ones(1), async_op=True)
        assert started.get_future_result().wait() == 0 and started.is_success()
        assert started._get_sequence_number() == blocking._get_sequence_number() + 1
        dist.barrier()
        failed: Any = dist.all_reduce(torch.ones(1 + rank), async_op=True)
        assert failed.get_future_result().wait() == 2
        assert failed.is_completed() and not failed.is_success() and failed.exception().kind == "Mismatch"

    world(job, 2, body)


@needs_backends
def test_the_backend_tells_its_timeout_and_its_failure(job: Job) -> None:
    def body(rank: int) -> None:
        backend: Any = dist.group.WORLD._get_backend(torch.device("cpu"))
        assert type(dist.group.WORLD) is dist.ProcessGroup and backend.get_error().name == "SUCCESS"
        if rank == 1:
            return job.await_mark("timed out")
        dist.group.WORLD.set_timeout(SHORT)
        assert backend.options._timeout == SHORT
        with pytest.raises(Error):
            total()
        assert backend.get_error().name == "TIMEOUT"
        job.mark("timed out")

    world(job, 2, body)


def test_errors_have_torchs_name_for_the_call(job: Job) -> None:
    def body(rank: int) -> None:
        with pytest.raises(Error, match="^all_gather_into_tensor: "):
            dist.all_gather_into_tensor(torch.ones(3), torch.ones(2))
        with pytest.raises(Error) as caught:
            dist.all_gather([torch.ones(1), torch.ones(1)], torch.ones(1)) if rank else total()
        assert "all_gather #1" in str(caught.value) and "all_reduce #1" in str(caught.value)
        assert "allgather" not in str(caught.value)

    world(job, 2, body)


@pytest.mark.parametrize("fault", ["timeout", "abort", "mismatch"])
def test_a_side_groups_failure_spares_the_default_group(job: Job, fault: str) -> None:
    def body(rank: int) -> None:
        side = dist.new_group(timeout=SHORT if fault == "timeout" else None)
        if rank == 0 or fault == "mismatch":
            with pytest.raises(Error, match="rank 1"):
                dist.all_reduce(torch.ones(1 + rank), group=side)
        elif fault == "abort":
            side.abort()
        assert total() == total(dist.new_group()) == 2

    world(job, 2, body)


def test_a_death_fails_every_group(job: Job) -> None:
    def body(rank: int) -> None:
        side = dist.new_group()
        job.mark(f"made{rank}")
        if rank == 1:
            job.await_mark("made0")
            os.kill(os.getpid(), signal.SIGKILL)
        for group in (side, None):
            with pytest.raises(Error, match="rank 1 .*exited"):
                total(group)

    world(job, 2, body, killed=[1])


def stop_rank_1(job: Job, rank: int) -> int:
    """Gives rank 0 the process id of rank 1, which stands still until it is continued."""
    pids: list[Any] = [None, None]
    dist.all_gather_object(pids, os.getpid())
    job.mark(f"gathered{rank}")
    if rank == 0:
        job.await_mark("gathered1")
        os.kill(pids[1], signal.SIGSTOP)
        job.mark("stopped")
    job.await_mark("stopped")
    return int(pids[1])


def test_a_silent_rank_is_logged_and_waited_for(job: Job) -> None:
    def body(rank: int) -> None:
        # A limit that is set turns the tolerance off, so it is put back to spare this test 30 seconds.
        os.environ["ALLHANDS_LIVENESS_TIMEOUT"] = "1s"
        allhands.torch._meeting._variable = lambda name: "lo" if name == "ALLHANDS_INTERFACE" else None
        records: queue.Queue[logging.LogRecord] = queue.Queue()
        logging.getLogger("allhands").addHandler(logging.handlers.QueueHandler(records))
        dist.init_process_group("allhands", f"file://{job.store}", world_size=2, rank=rank)
        stopped = stop_rank_1(job, rank)
        work = dist.all_reduce(data := torch.ones(1), async_op=True)
        if rank == 0:
            while "rank 1 has sent no heartbeat" not in records.get(timeout=HANG).getMessage():
                pass
            time.sleep(2)  # Longer than a verdict would take.
            os.kill(stopped, signal.SIGCONT)
        assert work.wait() and data.item() == 2

    job.fork(2, body)


@pytest.mark.parametrize("limit", ["torch's timeout", "ALLHANDS_LIVENESS_TIMEOUT"])
def test_a_silent_rank_fails_a_call_at_its_limit(job: Job, limit: str) -> None:
    def body(rank: int) -> None:
        if limit.isupper():
            os.environ[limit] = "2s"
        dist.init_process_group("allhands", f"file://{job.store}", world_size=2, rank=rank)
        group = dist.new_group(timeout=None if limit.isupper() else SHORT)
        stopped = stop_rank_1(job, rank)
        if rank == 1:
            time.sleep(HANG)
        try:
            with pytest.raises(Error, match="rank 1 .*frozen or cut off"):
                total(group)
        finally:
            os.kill(stopped, signal.SIGKILL)

    job.fork(2, body, killed=[1])


def test_a_wait_for_a_message_can_outlast_the_groups_timeout(job: Job) -> None:
    def body(rank: int) -> None:
        group, data = dist.new_group(timeout=SHORT), tensor([rank])
        time.sleep(1.5 * rank)
        (dist.isend if rank else dist.irecv)(data, 1 - rank, group).wait(timedelta(seconds=HANG))
        assert data.item() == 1

    world(job, 2, body)


def test_a_new_group_does_not_wait_for_a_started_call(job: Job) -> None:
    def body(rank: int) -> None:
        early = dist.barrier(async_op=True) if rank == 0 else None
        assert total(dist.new_group()) == 2
        (early or dist.barrier(async_op=True)).wait()

    world(job, 2, body)


def test_destroying_gives_up_a_call_and_a_send_that_nobody_takes(job: Job) -> None:
    def body(rank: int) -> None:
        side = dist.new_group()
        if rank == 1:
            job.await_mark("destroyed")
            with pytest.raises(Error, match="rank 0 "):
                total(side)
            return
        dist.all_reduce(torch.ones(1), group=side, async_op=True)
        dist.isend(torch.empty(100 << 20, dtype=torch.uint8), 1)
        dist.destroy_process_group()
        job.mark("destroyed")

    world(job, 2, body)


def test_a_signal_handler_runs_after_the_call_and_may_use_the_group(job: Job) -> None:
    def body(rank: int) -> None:
        def interrupt() -> None:
            time.sleep(0.2)
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR1)
            time.sleep(0.2)
            job.mark("signalled")

        totals: list[float] = []
        signal.signal(signal.SIGUSR1, lambda *_: totals.append(total()))
        if rank == 1:
            job.await_mark("signalled")
            dist.barrier()
            signal.raise_signal(signal.SIGUSR1)
        else:
            work = dist.barrier(async_op=True)
            threading.Thread(target=interrupt).start()
            work.wait()
        assert totals == [2]

    world(job, 2, body)


@pytest.mark.parametrize("is_restored", [False, True])
def test_ctrl_c_ends_a_blocking_call(job: Job, is_restored: bool) -> None:
    def body(rank: int) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        dist.init_process_group("allhands", f"file://{job.store}", world_size=2, rank=rank)
        if rank == 1:
            return job.await_mark("interrupted")
        if is_restored:
            signal.signal(signal.SIGINT, signal.signal(signal.SIGINT, signal.SIG_IGN))
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
            dist.barrier()
        job.mark("interrupted")

    job.fork(2, body)


def test_a_process_that_a_callback_starts_has_the_callers_signal_mask(job: Job) -> None:
    def body(rank: int) -> None:
        def blocked_in_a_child(_: object) -> str:
            program = "import signal; print(sorted(map(int, signal.pthread_sigmask(signal.SIG_BLOCK, []))))"
            return subprocess.check_output([sys.executable, "-c", program], text=True).strip()

        signal.pthread_sigmask(signal.SIG_SETMASK, [signal.SIGUSR2])
        if rank == 1:
            job.await_mark("attached")
        future = dist.all_reduce(torch.ones(1), async_op=True).get_future().then(blocked_in_a_child)
        job.mark("attached")
        assert future.wait() == f"[{int(signal.SIGUSR2)}]"

    world(job, 2, body)


def test_options_set_one_group_apart(job: Job) -> None:
    def body(rank: int) -> None:
        with pytest.raises(Error, match="no setting called colour"):
            allhands.torch.Options(colour="red")  # type: ignore[call-arg]
        # Nothing is compressed within a host, so the setting shows only if the ranks disagree on it.
        lossy = dist.new_group(pg_options=allhands.torch.Options(compression=("bf16", "int8")[rank]))
        with pytest.raises(Error, match="compressed to bf16"):
            dist.all_reduce(torch.ones(1 << 16), group=lossy)
        assert total(dist.new_group()) == total() == 2

    world(job, 2, body)


def test_the_hook_averages_and_compresses_gradients_and_nothing_else(job: Job) -> None:
    def body(rank: int) -> None:
        def hooked(module: torch.nn.Module, compression: Any) -> DistributedDataParallel:
            parallel = DistributedDataParallel(module)
            parallel.register_comm_hook(allhands.torch.CompressionState(compression), allhands.torch.compression_hook)
            return parallel

        assert_trains(hooked(model(), "int8"), rank)
        wide = hooked(torch.nn.Linear(1 << 16, 1), ("bf16", "int8")[rank])
        dist.all_reduce(torch.ones(1 << 16), async_op=True).wait()
        with pytest.raises(RuntimeError, match="compressed to bf16"):
            wide(torch.ones(1 << 16)).backward()

    world(job, 2, body)


def test_polling_a_refused_call_does_not_let_the_next_take_its_place(job: Job) -> None:
    def body(rank: int) -> None:
        refused = dist.all_gather_into_tensor(torch.ones(3), torch.ones(2), async_op=True)
        while not refused.is_completed():
            time.sleep(0.001)
        with pytest.raises(Error, match="went on without waiting"):
            total()

    world(job, 1, body)


@needs_backends
def test_torchs_check_for_nan_and_its_flight_recorder_see_our_calls(job: Job) -> None:
    def body(rank: int) -> None:
        os.environ["TORCH_DIST_NAN_CHECK"] = "1"
        dist.init_process_group("allhands", store=dist.HashStore(), world_size=1, rank=0)
        dist.all_reduce(torch.ones(1), async_op=True).wait()
        if torch.__version__ >= "2.16":
            trace = json.loads(torch._C._distributed_c10d._dump_fr_trace_json(backend="allhands"))
            assert [entry["state"] for entry in trace["entries"]] == ["completed"]
        with pytest.raises(RuntimeError, match="NaN"):
            dist.all_reduce(tensor([float("nan")]))

    job.fork(1, body)
