"""CPU time, and stalls, in ways that other work on the machine disturbs little."""

import asyncio
import http.client
import resource
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil


def cpu_of_processes(pids):
    """With their children, living or ended."""
    total = 0
    for root in map(psutil.Process, pids):
        for each in (root, *root.children(recursive=True)):
            with suppress(psutil.Error, OSError):
                times = each.cpu_times()
                total += times.children_user + times.children_system
                total += time.clock_gettime(~each.pid << 3 | 2)
    return total


def cpu_of_client(doubles):
    """This process and the commands that it has run, less the threads of the doubles."""
    commands = resource.getrusage(resource.RUSAGE_CHILDREN)
    theirs = sum(time.clock_gettime(time.pthread_getcpuclockid(each.ident)) for each in doubles)
    return time.process_time() + commands.ru_utime + commands.ru_stime - theirs


async def settle(pids):
    """Let chores finish what earlier requests left, such as indexing."""
    for _ in range(50):
        before = cpu_of_processes(pids)
        await asyncio.sleep(0.1)
        if cpu_of_processes(pids) - before < 0.003:
            return


@contextmanager
def stalls_of(pid, port):
    """Yields a list of the CPU that the loop used before each reply to /health/live."""
    stalls = [0]
    done = threading.Event()

    def loop_seconds():
        return int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) / 1e9

    def probe():
        connection = http.client.HTTPConnection("127.0.0.1", port)
        while not done.wait(0.005):
            connection.request("GET", "/health/live")
            before = loop_seconds()
            connection.getresponse().read()
            stalls.append(loop_seconds() - before)
        connection.close()

    thread = threading.Thread(target=probe)
    thread.start()
    try:
        yield stalls
    finally:
        done.set()
        thread.join()
