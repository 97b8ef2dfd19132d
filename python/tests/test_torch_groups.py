"""The switch that replaces Gloo, and the ways to make a group other than `new_group`."""

import os
import signal
import socket
import subprocess
import sys
from datetime import timedelta
from types import ModuleType
from typing import Any

import pytest
import torch
import torch.distributed as dist
from conftest import HANG, Job
from torch.nn.parallel import DistributedDataParallel
from torch_support import IS_NEW, assert_trains, gloo_is_running, model, needs_backends, total, world

import _allhands_autoload
import allhands.torch
from allhands.torch import Backend, Error

CPU, PATIENCE = torch.device("cpu"), timedelta(seconds=HANG)


def python(program: str, **variables: str) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, "-c", program]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, check=False)


def test_without_the_variable_torch_loads_nothing_of_ours() -> None:
    done = python("import sys, torch; print([name for name in sys.modules if 'allhands' in name])")
    assert done.stdout == "['_allhands_autoload']\n", done.stderr


def test_the_variable_takes_effect_and_says_so_once_or_is_an_error() -> None:
    program = """
import torch, torch.distributed as dist
dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1)
print(type(dist.new_group(backend="gloo")._get_backend(torch.device("cpu"))).__module__)
print(type(dist.group.WORLD._get_backend(torch.device("cpu"))).__module__)
"""
    done = python(program, ALLHANDS_REPLACE_GLOO="1", CUDA_VISIBLE_DEVICES="")
    if IS_NEW:
        assert done.stdout.count("allhands.torch") == 2 and done.stderr.count("has replaced Gloo") == 1, done.stderr
    else:
        assert done.returncode == 1 and "lets nothing replace Gloo" in done.stderr


def test_a_variable_that_is_neither_on_nor_off_is_an_error() -> None:
    done = python("import torch", ALLHANDS_REPLACE_GLOO="maybe")
    assert done.returncode == 1 and "ALLHANDS_REPLACE_GLOO is 'maybe'" in done.stderr


def test_rays_workers_get_the_switch_beside_their_own_environment(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(os, "environ", {"RAY_RUNTIME_ENV_HOOK": "copy.deepcopy"})
    _allhands_autoload.pass_switch_on()
    assert os.environ["RAY_RUNTIME_ENV_HOOK"] == "_allhands_autoload.add_switch_to_ray"
    changed = _allhands_autoload.add_switch_to_ray({"pip": ["six"], "env_vars": {"A": "b"}})
    assert changed == {"pip": ["six"], "env_vars": {"A": "b", "ALLHANDS_REPLACE_GLOO": "1"}}


@needs_backends
def test_ddp_trains_under_gloos_name_with_no_gloo(job: Job) -> None:
    def body(rank: int) -> None:
        assert_trains(DistributedDataParallel(model()), rank)
        assert dist.get_backend() == dist.group.WORLD.name() == "gloo" and not gloo_is_running()

    world(job, 2, body, "switched")


@needs_backends
def test_gloos_class_is_replaced_even_in_a_module_that_has_imported_it(job: Job) -> None:
    def body(rank: int) -> None:
        library: Any = sys.modules.setdefault("library", ModuleType("library"))
        library.Base = dist.ProcessGroupGloo
        allhands.torch.replace_gloo()
        options = library.Base._Options()
        options._devices, options._timeout = [library.Base.create_device(hostname="127.0.0.1")], PATIENCE
        store, kind = dist.FileStore(str(job.store), 2), dist.ProcessGroup.BackendType.GLOO
        group = dist.ProcessGroup(store, rank, 2)
        group._set_default_backend(kind)
        group._register_backend(CPU, kind, library.Base(store, rank, 2, options))
        parallel: Any = DistributedDataParallel(model(), process_group=group)
        assert "gloo_num_threads" not in parallel._get_ddp_logging_data(), "DDP has read our backend as Gloo's class"
        assert_trains(parallel, rank)
        assert group._get_backend(CPU).options._timeout == PATIENCE and not gloo_is_running()

    job.fork(2, body)


@needs_backends
def test_gloo_keeps_the_devices_that_we_do_not_serve(job: Job) -> None:
    class OnGpu(torch.Tensor):
        """There may be no GPU here. Gloo's C++ still sees a tensor on the CPU."""

        is_cpu, device = False, torch.device("cuda")  # type: ignore[assignment]

    def body(rank: int) -> None:
        backend: Any = dist.group.WORLD._get_backend(torch.device("cuda"))
        assert total() == 2 and not gloo_is_running()
        backend.allreduce([data := torch.ones(1).as_subclass(OnGpu)], dist.AllreduceOptions()).wait()
        assert data.item() == 2 and gloo_is_running() and total() == 2

    world(job, 2, body, "switched")


def test_a_backend_forms_through_any_store_or_says_that_it_cannot(job: Job) -> None:
    def body(rank: int) -> None:
        store = dist.FileStore(str(job.store), 2)
        if not IS_NEW:
            with pytest.raises(Error, match="needs PyTorch 2.14"):
                Backend(store, rank, 2, PATIENCE)
            return
        with pytest.raises(Error, match="no rank 2"):
            Backend(store, 2, 2, PATIENCE)
        backend = Backend(store, rank, 2, PATIENCE)
        backend.allreduce([data := torch.ones(1)]).wait()
        assert (backend.rank(), backend.size(), data.item()) == (rank, 2, 2)
        backend.shutdown()

    job.fork(2, body)


@needs_backends
def test_a_group_splits_into_the_ranks_that_are_named(job: Job) -> None:
    def body(rank: int) -> Any:
        part = dist.group.WORLD.split_group([0, 2], group_name="ends")
        return part and (part.rank(), total(part))

    assert world(job, 3, body) == [(0, 2), None, (1, 2)]


@pytest.mark.skipif(torch.__version__ < "2.16", reason="an older split_group needs a GPU")
@pytest.mark.parametrize("backend", ["allhands", "switched"])
def test_a_split_group_can_be_split_again(job: Job, backend: str) -> None:
    def body(rank: int) -> Any:
        group: Any = dist.split_group(split_ranks=[[1, 2, 3], [0]])
        if rank == 0:
            return total(group)
        inner: Any = dist.split_group(group, [[0, 2], [1]], pg_options=allhands.torch.Options(transport="tcp"))
        again: Any = dist.split_group(inner, [list(range(inner.size()))])
        dist.all_gather_object(members := [None] * again.size(), rank, again)
        return total(group), members

    assert world(job, 4, body, backend, device_id=torch.device("cpu", 0)) == [1, (3, [1, 3]), (3, [2]), (3, [1, 3])]


@needs_backends
def test_the_survivors_of_a_death_shrink_the_group_and_train(job: Job) -> None:
    def body(rank: int) -> None:
        if rank == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(Error, match="rank 0 "):
            total()
        dist.shrink_group([0])
        assert (dist.get_rank(), dist.get_world_size(), total(dist.new_group())) == (rank - 1, 2, 2)
        assert_trains(DistributedDataParallel(model()), rank - 1)

    world(job, 3, body, killed=[0])


@needs_backends
def test_reconfigure_changes_the_rank_and_size_after_a_death(job: Job) -> None:
    def body(rank: int) -> None:
        with pytest.raises(Error, match="until it is reconfigured"):
            total()
        dist.distributed_c10d._get_default_store().set(f"handle{rank}", dist._get_reconfigure_handle())
        handles = [dist.distributed_c10d._get_default_store().get(f"handle{it}").decode() for it in range(3)]
        dist._reconfigure(1, set(handles)).wait()
        job.mark(f"reconfigured{rank}")
        if rank == 1:
            job.await_mark("reconfigured0")
            job.await_mark("reconfigured2")
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(Error, match="exited"):
            total()
        dist._reconfigure(2, [handles[2], handles[0]]).wait()
        assert (dist.get_rank(), dist.get_world_size()) == (1 - rank // 2, 2)
        assert_trains(DistributedDataParallel(model()), dist.get_rank())

    world(job, 3, body, killed=[1], enable_reconfigure=True)


@needs_backends
def test_a_group_can_join_the_ranks_of_torchruns_on_several_hosts(job: Job) -> None:
    def body(rank: int) -> None:
        # As under torchft, each rank is that of another launch of one host. Hosts share no private folder.
        (home := job.folder / f"host{rank}").mkdir()
        os.environ.update(RANK="0", WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", HOME=str(home), TMPDIR=str(home))
        socket.gethostname = lambda: home.name
        backend = Backend(dist.FileStore(str(job.store), 2), rank, 2, PATIENCE)
        backend.allreduce([data := torch.ones(1)]).wait()
        assert data.item() == 2

    job.fork(2, body)
