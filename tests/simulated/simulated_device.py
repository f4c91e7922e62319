"""An accelerator called "sim", in pure Python. Importing this module registers it with torch.

Its tensors lie in host memory and its kernels are the CPU's. A value is computed at once, but the kernel's cost goes
into a queue, and only a process that waits for the device pays it. So a missing synchronisation shows as it would on
a card. Its memory is bounded, and a worker shares it with the caller. It answers NVML and torch's profiler too.

It has no recurrent cells and no streams, and it rests on private parts of torch.
"""

import ctypes
import mmap
import os
import tempfile
import time
import weakref
from contextlib import contextmanager, nullcontext
from functools import partial
from types import ModuleType, SimpleNamespace

import pynvml
import torch
from torch._C import _acc
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

aten, CPU_KERNEL = torch.ops.aten, torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
IDLE_WATTS, BUSY_WATTS = 50, 250
PROFILER_SLOWDOWN = 3  # of every later kernel in that process; a real one is milder


class Card(ctypes.Structure):
    """What the caller and its workers share. Tests set the first six."""

    _fields_ = [
        ("kernel_s", ctypes.c_double),
        ("capacity_bytes", ctypes.c_int64),
        ("counter_gain", ctypes.c_double),  # below 1, the energy counter reads low
        ("tells_free_memory", ctypes.c_bool),
        ("shares_memory", ctypes.c_bool),  # between processes, as CUDA does
        ("cached_bytes", ctypes.c_int64),  # that the caller's allocator keeps for reuse
        ("open_handles", ctypes.c_int64),  # on memory that the caller shared
        ("caller_pid", ctypes.c_int64),
        ("caller_bytes", ctypes.c_int64),
        ("counter_reads", ctypes.c_int64),
    ]

    def reset(self):
        self.kernel_s, self.capacity_bytes, self.counter_gain = 0, 2**30, 1
        self.tells_free_memory, self.counter_reads = True, 0
        self.shares_memory, self.cached_bytes = True, 0


def _open_card():
    variable = "SIMULATED_CARD" + os.environ.get("PYTEST_XDIST_WORKER", "")  # tests that run at once get a card each
    is_caller = variable not in os.environ
    if is_caller:
        file = tempfile.NamedTemporaryFile()  # noqa: SIM115 (it lasts as long as the process)
        file.truncate(ctypes.sizeof(Card))
        os.environ[variable] = file.name
    else:
        file = open(os.environ[variable], "r+b")  # noqa: SIM115
    shared = Card.from_buffer(mmap.mmap(file.fileno(), 0))
    if is_caller:
        shared.caller_pid = os.getpid()
        shared.reset()
    return shared, file


card, _file = _open_card()
own = SimpleNamespace(used_bytes=0, peak_bytes=0, busy_until_s=0.0, queued_s=0.0, slowdown=1, spans=None)


# The queue


def synchronize(index=0):
    time.sleep(max(own.busy_until_s - time.perf_counter(), 0))


def _enqueue():
    start_s, length_s = max(own.busy_until_s, time.perf_counter()), card.kernel_s * own.slowdown
    own.busy_until_s, own.queued_s = start_s + length_s, own.queued_s + length_s
    if own.spans is not None:
        own.spans.append((start_s, length_s))


class Event:
    def __init__(self, enable_timing=False):
        self.at_s = None

    def record(self):
        self.at_s = max(own.busy_until_s, time.perf_counter())

    def elapsed_time(self, end):
        if end.at_s > time.perf_counter():
            raise RuntimeError("The device has not reached this event.")
        return 1e3 * (end.at_s - self.at_s)


class SIMGraph:
    """Like a captured graph, it works in memory that the allocator handed out earlier."""

    def replay(self):
        _enqueue()


# The allocator


def _free_bytes():
    others_bytes = 0 if os.getpid() == card.caller_pid else card.caller_bytes + card.cached_bytes
    return card.capacity_bytes - own.used_bytes - others_bytes


def _empty_cache():
    if os.getpid() == card.caller_pid:
        card.cached_bytes = 0


def _charge(size_bytes):
    own.used_bytes += size_bytes
    own.peak_bytes = max(own.peak_bytes, own.used_bytes)
    if os.getpid() == card.caller_pid:
        card.caller_bytes = own.used_bytes


def _mem_get_info(index=0):
    if not card.tells_free_memory:
        raise RuntimeError("sim does not say how much memory is free.")
    return _free_bytes(), card.capacity_bytes


def _memory_stats(index=0):
    peaks = dict.fromkeys(["allocated_bytes.all.peak", "reserved_bytes.all.peak"], own.peak_bytes)
    return {"allocated_bytes.all.current": own.used_bytes, **peaks}


def _seen_on(device, tensor):
    """The same bytes as a tensor of `device`. It does not keep them alive."""
    held = tensor.untyped_storage()
    if device == "cpu" and not held.nbytes():
        return torch.empty(tensor.shape, dtype=tensor.dtype)  # an `out=`, which the kernel must be able to resize
    storage = torch._C._construct_storage_from_data_pointer(held.data_ptr(), torch.device(device), held.nbytes())
    blank = torch.empty(0, dtype=tensor.dtype) if device == "cpu" else _acc.create_empty_tensor((0,), tensor.dtype)
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    return aten.set_.source_Storage_storage_offset.redispatch(CPU_KERNEL, blank, storage, *layout)


def _adopt(host):
    """Charge a new host tensor to the allocator, and make it the device's."""
    held = host.untyped_storage()
    if held.nbytes() > _free_bytes():
        raise torch.OutOfMemoryError(f"sim is out of memory: {held.nbytes()} bytes wanted, {_free_bytes()} free.")
    tensor = _seen_on("sim:0", host)
    _charge(held.nbytes())
    weakref.finalize(tensor.untyped_storage(), lambda: _charge(-held.nbytes()))
    return tensor


def _new_storage(cls, *args, **kwargs):
    """torch has no allocator for this device, and would crash."""
    if str(kwargs.get("device")).startswith("sim"):
        return torch.empty(*args, dtype=torch.uint8, device="sim").untyped_storage()
    return torch._C.StorageBase.__new__(cls, *args, **kwargs)


# Sharing between processes. The borrower maps a file, whose bytes reach the lender when the handle is released.

_lent = {}


def _share(storage):
    if storage.device.type != "sim" or not card.shares_memory:
        raise RuntimeError("_share_cuda_: only available on CUDA")
    memory = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
    file = tempfile.NamedTemporaryFile(buffering=0)  # noqa: SIM115 (it lasts until the handle is released)
    file.write(memory)
    _lent[file.name] = file, memory
    card.open_handles += 1
    return 0, file.name, storage.nbytes(), 0, file.name, 0, b"", False


def _open_shared(index, name, size_bytes, offset, counter, counter_offset, event, needs_event):
    host = torch.from_file(name, shared=True, size=size_bytes, dtype=torch.uint8)
    storage = _seen_on("sim:0", host).untyped_storage()
    weakref.finalize(storage, lambda: (host, _count_release()))  # as torch does, unless the borrower is killed
    return storage


def _count_release():
    card.open_handles -= 1


def _release(counter, counter_offset):
    file, memory = _lent.pop(counter)
    with file:
        file.seek(0)
        file.readinto(memory)
    _count_release()


# The kernels


def _to_host(value):
    if isinstance(value, torch.device):
        return torch.device("cpu")
    return _seen_on("cpu", value) if isinstance(value, torch.Tensor) and value.device.type == "sim" else value


def _kernel(op, *args, **kwargs):
    """Any op, by the CPU's kernel."""
    name = op.name().removeprefix("aten::").partition(".")[0]
    if op.is_view or name in ("set_", "_unsafe_view"):
        return op.redispatch(CPU_KERNEL, *args, **kwargs)  # these touch no bytes
    given = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    if not (name == "copy_" or name.startswith("index")) and any(x.is_cpu and x.dim() for x in given):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got sim:0 and cpu.")
    if name == "_local_scalar_dense" or (name == "copy_" and args[0].is_cpu):
        synchronize()
    elif not name.startswith("empty"):
        _enqueue()
    host_args, host_kwargs = tree_map(_to_host, (args, kwargs))
    originals = dict(zip(map(id, tree_leaves((host_args, host_kwargs))), tree_leaves((args, kwargs)), strict=True))

    def to_device(host):
        if (original := originals.get(id(host))) is None:
            return _adopt(host)
        return original if original.shape == host.shape else original.set_(_adopt(host))

    return tree_map_only(torch.Tensor, to_device, op(*host_args, **host_kwargs))


def _autocast(op, *args):
    dtype = torch.get_autocast_dtype("sim")
    with torch.autocast("sim", enabled=False):
        return op(*tree_map_only(torch.Tensor, lambda tensor: tensor.to(dtype), args))


# The sensors


def _busy_s():
    return own.queued_s - max(own.busy_until_s - time.perf_counter(), 0)


def _millijoules(handle):
    """The counter moves ten times a second."""
    card.counter_reads += 1
    late_s = time.perf_counter() % 0.1
    joules = (
        IDLE_WATTS * time.perf_counter() + (BUSY_WATTS - IDLE_WATTS) * _busy_s() - late_s * _milliwatts(handle) / 1e3
    )
    return int(1e3 * card.counter_gain * joules)


def _milliwatts(handle):
    # The short gaps between calls do not show, as in a reading that is a mean.
    return 1000 * (BUSY_WATTS if own.busy_until_s > time.perf_counter() - 0.05 else IDLE_WATTS)


_real_profile, _real_activities = torch.autograd.profiler.profile, torch.profiler.supported_activities


@contextmanager
def _device_profile():
    def kernel(start_s, length_s):
        return SimpleNamespace(
            start_ns=lambda: round(1e9 * start_s),
            duration_ns=lambda: round(1e9 * length_s),
            device_type=lambda: torch.autograd.DeviceType.PrivateUse1,
            is_user_annotation=lambda: False,
        )

    own.spans = spans = []
    yield SimpleNamespace(kineto_results=SimpleNamespace(events=lambda: [kernel(*span) for span in spans]))
    own.spans, own.slowdown = None, PROFILER_SLOWDOWN


class _Profile(_real_profile):
    def __new__(cls, *args, **kwargs):
        return _device_profile() if kwargs.get("use_device") == "sim" else super().__new__(cls)


torch.autograd.profiler.profile = _Profile
torch.profiler.supported_activities = lambda: {*_real_activities(), torch.profiler.ProfilerActivity.PrivateUse1}
vars(pynvml).update(
    nvmlInit=lambda: None,
    nvmlShutdown=lambda: None,
    nvmlDeviceGetHandleByUUID={"GPU-simulated": "handle"}.__getitem__,
    nvmlDeviceGetTotalEnergyConsumption=_millijoules,
    nvmlDeviceGetPowerUsage=_milliwatts,
    nvmlDeviceGetComputeRunningProcesses=lambda handle: [],
    nvmlDeviceGetCurrentClocksEventReasons=lambda handle: 0,
)

sim = ModuleType("torch.sim")
vars(sim).update(
    synchronize=synchronize,
    Event=Event,
    SIMGraph=SIMGraph,
    device=lambda index: nullcontext(),
    is_available=lambda: True,
    is_initialized=lambda: True,
    _is_in_bad_fork=lambda: False,
    device_count=lambda: 1,
    current_device=lambda: 0,
    get_device_properties=lambda index=0: SimpleNamespace(
        name="Simulated card", uuid="simulated", total_memory=card.capacity_bytes, L2_cache_size=1024
    ),
    manual_seed_all=lambda seed: None,  # it shares the CPU's generator
    get_rng_state=lambda device=None: torch.get_rng_state(),
    set_rng_state=lambda state, device=None: torch.set_rng_state(state),
    get_amp_supported_dtype=lambda: [torch.bfloat16, torch.float16],
    empty_cache=_empty_cache,
    mem_get_info=_mem_get_info,
    memory_stats=_memory_stats,
    reset_peak_memory_stats=lambda index=0: setattr(own, "peak_bytes", own.used_bytes),
)
_setup_privateuseone_for_python_backend("sim", sim)
torch._C._accelerator_synchronizeDevice = synchronize  # a backend in Python has no hook for this one
torch.UntypedStorage.__new__ = _new_storage
torch.UntypedStorage._share_cuda_ = _share
torch.UntypedStorage._new_shared_cuda = staticmethod(_open_shared)
torch.UntypedStorage._release_ipc_counter_cuda = staticmethod(_release)
_fallback, _overrides = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
_fallback.fallback(_kernel, "PrivateUse1")
_CREATING = (aten.empty_strided.default, aten.empty.memory_format)  # `torch.tensor` cannot reach a fallback for these
for _op in (aten.copy_.default, aten._convolution.default, aten.convolution_backward.default, *_CREATING):
    _overrides.impl(_op, partial(_kernel, _op), "PrivateUse1")
_fallback.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
for _op in (aten.linear.default, aten.matmul.default, aten.conv2d.default):
    _overrides.impl(_op, partial(_autocast, _op), "AutocastPrivateUse1")
