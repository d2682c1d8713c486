"""Maps a function over tasks on several threads, and yields the results in order."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from typing import TypeVar

from fidnet_runtime.core.buffers import enable_buffer_pool
from fidnet_runtime.core.resources import Resources, one_blas_thread

Task = TypeVar("Task")
TaskResult = TypeVar("TaskResult")


def map_ordered(
    function: Callable[[Task], TaskResult],
    tasks: Iterable[Task | None],
    estimate_bytes: Callable[[Task], int],
    resources: Resources,
    queue_length: int = 0,
) -> Iterator[TaskResult]:
    """Yield the result of each task, with as many running at once as the resources allow.

    A task of None is a heartbeat: it starts nothing, but lets finished results out, so that a
    camera's rows do not wait for the next task. `queue_length` tasks wait for a thread, so that
    none idles while the caller takes a result; they delay the results by as many tasks.
    """

    def run(task: Task) -> TaskResult:
        with one_blas_thread():
            return function(task)

    running: deque[Future[TaskResult]] = deque()
    pool: ThreadPoolExecutor | None = None
    with ExitStack() as exit_stack:
        for task in tasks:
            if task is not None:
                concurrency = resources.count_concurrent(estimate_bytes(task))
                # A thread keeps its buffers while idle, so start no more than can work at once.
                pool = pool or exit_stack.enter_context(
                    ThreadPoolExecutor(concurrency, initializer=enable_buffer_pool)
                )
                while len(running) >= concurrency + queue_length:
                    yield running.popleft().result()
                running.append(pool.submit(run, task))
            while running and running[0].done():
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
