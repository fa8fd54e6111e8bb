"""Partitioning the members, and running the partitions on threads."""

import math
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from itertools import pairwise

import torch

from repulsive.engine.selection import ExecutionPlan

_PARTITION_BYTES = 2**23  # Fits the cache.
_ACCELERATOR_PARTITION_BYTES = 2**31
_MIN_BYTES_PER_WORKER = 2**19
_MIN_BYTES_FOR_KERNEL_THREADS = 2**22
_MALLOC_THRESHOLD = 2**25 - 2**16
_configuration_lock = threading.Lock()


class Workers:
    """Threads for the replayed path. Partition ``i`` always belongs to worker ``i % count``.

    They meet only between rounds of steps, unlike PyTorch's threads, which meet after every kernel
    and so stall when another process takes a core.
    """

    def __init__(self, plan: ExecutionPlan, member_count: int, is_cpu: bool) -> None:
        thread_count, total_bytes = torch.get_num_threads(), plan.member_bytes * member_count
        useful_count = total_bytes // _MIN_BYTES_PER_WORKER if plan.is_batched else member_count
        self.count = (
            max(1, min(thread_count, member_count, useful_count)) if plan.is_replayed else 1
        )
        max_bytes = _PARTITION_BYTES if is_cpu else _ACCELERATOR_PARTITION_BYTES
        partition_count = min(
            member_count, self.count * math.ceil(total_bytes / self.count / max_bytes)
        )
        if plan.is_replayed and not plan.is_batched:
            partition_count = member_count
        bounds = [member_count * index // partition_count for index in range(partition_count + 1)]
        self.partitions = [slice(*pair) for pair in pairwise(bounds)]
        # Once glibc has freed a buffer this large, it stops returning smaller ones to the system,
        # from which kernels that allocate would fetch them page by page at every step.
        torch.empty(_MALLOC_THRESHOLD, dtype=torch.uint8, device="cpu")
        is_small = plan.member_bytes <= _MIN_BYTES_FOR_KERNEL_THREADS
        kernel_threads = 1 if is_small else thread_count // self.count
        self.pool = ThreadPoolExecutor(
            self.count, "repulsive", _configure_thread, (kernel_threads,)
        )

    def map_partitions[T](self, function: Callable[[int], T]) -> list[T]:
        """Call ``function`` with each partition's index. No call outlives an exception."""
        indices, is_cancelled = range(len(self.partitions)), False
        futures: list[Future[list[T]]] = []

        def run(worker: int) -> list[T]:
            return [function(index) for index in indices[worker :: self.count] if not is_cancelled]

        try:
            futures.extend(self.pool.submit(run, worker) for worker in range(self.count))
            results = [future.result() for future in futures]
        except BaseException:
            is_cancelled = True
            wait(futures)
            raise
        return [results[index % self.count][index // self.count] for index in indices]


def _configure_thread(kernel_threads: int) -> None:
    """These settings belong to the thread, so the caller's are unchanged."""
    torch.set_flush_denormal(True)
    with _configuration_lock:
        default = torch.get_num_threads()
        if default != kernel_threads:
            torch.set_num_threads(kernel_threads)
            # That also set the value that new threads inherit, so another thread resets it.
            other = threading.Thread(target=torch.set_num_threads, args=(default,))
            other.start()
            other.join()
