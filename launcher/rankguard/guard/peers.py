"""Finds who a rank's peers are, and keeps one barrier for each set of them."""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
from typing import Any, Sequence

from rankguard.guard.barrier import Barrier
from rankguard.guard.recorder import Group
from rankguard.guard.settings import SETTINGS
from rankguard.guard.transports import Alone, OverHorovod, OverMpi, OverStrategy, Transport

_barriers: dict[Any, Barrier] = {}
_horovod_groups: dict[int, Group] = {}


class Known:
    """What the hooks have learnt."""

    horovod_ranks: Sequence[int] | None = None  # set where Horovod runs on part of the job
    used_horovod = False
    strategy: Any = None
    coordinator = False


def horovod() -> Any:
    """Horovod's operations, if it is running."""
    ops = sys.modules.get("horovod.tensorflow.mpi_ops")
    return ops if ops is not None and ops.is_initialized() else None


def running_mpi() -> Any:
    mpi = sys.modules.get("mpi4py.MPI")
    return mpi if mpi is not None and mpi.Is_initialized() and not mpi.Is_finalized() else None


def world_ranks(comm: Any) -> list[int]:
    mpi = sys.modules["mpi4py.MPI"]
    own, world = comm.Get_group(), mpi.COMM_WORLD.Get_group()
    try:
        return list(mpi.Group.Translate_ranks(own, list(range(comm.Get_size())), world))
    finally:
        own.Free()
        world.Free()


def _ranks_of_process_set(process_set_id: int) -> list[int]:
    return list(horovod()._basics._get_process_set_ids_and_ranks()[process_set_id])


def horovod_group(process_set_id: int) -> Group:
    if process_set_id not in _horovod_groups:
        ranks = _ranks_of_process_set(process_set_id)
        known = Known.horovod_ranks
        members = [known[rank] for rank in ranks] if known else ranks
        _horovod_groups[process_set_id] = Group("horovod", members)
    return _horovod_groups[process_set_id]


def forget_process_sets(*ids: int) -> None:
    """Horovod reuses the ids of removed sets. With no ids, forgets them all."""
    for process_set_id in ids or list(_horovod_groups):
        _horovod_groups.pop(process_set_id, None)
        _barriers.pop(("horovod", process_set_id), None)


def horovod_barriers() -> list[Barrier]:
    return [barrier for key, barrier in _barriers.items() if key[0] == "horovod"]


def of_process_set(process_set_id: int) -> Barrier:
    key = ("horovod", process_set_id)
    if key not in _barriers:
        group = horovod_group(process_set_id)
        if horovod().rank() not in _ranks_of_process_set(process_set_id):
            return alone()
        process_set = horovod()._temp_process_set_object(process_set_id)
        _barriers[key] = Barrier(group, lambda: _agree_on_transport(process_set, group))
    return _barriers[key]


def _agree_on_transport(process_set: Any, group: Group) -> Transport:
    """MPI is the faster, but only if every rank can use it."""
    slow = OverHorovod(process_set, group)
    offers = [0] * slow.size
    offers[slow.index] = _mpi_rank_beside_horovod() + 1
    ranks = [offer - 1 for offer in slow.total(offers)]
    return OverMpi.among(ranks, group) if min(ranks) >= 0 else slow


def _mpi_rank_beside_horovod() -> int:
    """-1 unless mpi4py can safely share Horovod's MPI."""
    try:
        if not (horovod().mpi_enabled() and horovod().mpi_threads_supported()):
            return -1
        if "mpi4py.MPI" not in sys.modules:
            # If it was built for another MPI, it must not start that one.
            options = importlib.import_module("mpi4py").rc
            options.initialize = options.finalize = False
            importlib.import_module("mpi4py.MPI")
        return int(running_mpi().COMM_WORLD.Get_rank())
    except Exception:
        return -1


def _of_communicator(comm: Any) -> Barrier:
    mpi = running_mpi()
    if mpi is None or not isinstance(comm, mpi.Intracomm):
        raise TypeError(f"comm must be an mpi4py communicator or a Horovod process set: {comm!r}")
    # As an attribute of the communicator, the barrier goes when that is freed.
    if _Keyval.value is None:
        _Keyval.value = mpi.Comm.Create_keyval()
    barrier: Barrier | None = comm.Get_attr(_Keyval.value)
    if barrier is None:
        group = getattr(comm, "rankguard_group", None) or Group("mpi", world_ranks(comm))
        barrier = Barrier(group, lambda: OverMpi.beside(comm, group))
        comm.Set_attr(_Keyval.value, barrier)
    return barrier


class _Keyval:
    value: int | None = None


def alone() -> Barrier:
    key = ("alone",)
    if key not in _barriers:
        _barriers[key] = Barrier(Group("alone", [SETTINGS.rank]), Alone)
    return _barriers[key]


def _of_strategy() -> Barrier:
    key = ("strategy", id(Known.strategy))
    if key not in _barriers:
        strategy, group = Known.strategy, Group("strategy", range(SETTINGS.size))
        _barriers[key] = Barrier(group, lambda: OverStrategy(strategy, group, SETTINGS.rank))
    return _barriers[key]


def _may_start_mpi() -> bool:
    """For a script that mpirun started, and that leaves all communication to us."""
    under_mpirun = "OMPI_COMM_WORLD_SIZE" in os.environ or "PMI_SIZE" in os.environ
    others = {"horovod", "mpi4py"} & sys.modules.keys() or "TF_CONFIG" in os.environ
    return under_mpirun and not others and importlib.util.find_spec("mpi4py") is not None


def find(comm: Any = None) -> Barrier:
    """The barrier over `comm`, or over the world that the script has started."""
    if comm is not None:
        if hasattr(comm, "process_set_id"):
            return of_process_set(comm.process_set_id)
        return _of_communicator(comm)
    if horovod() is not None:
        return of_process_set(0)
    if Known.strategy is not None:
        return _of_strategy()
    if SETTINGS.size > 1 and _may_start_mpi():
        importlib.import_module("mpi4py.MPI")
    mpi = running_mpi()
    return alone() if mpi is None or Known.coordinator else _of_communicator(mpi.COMM_WORLD)
