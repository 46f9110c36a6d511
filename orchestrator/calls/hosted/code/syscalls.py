"""The seccomp filter of a bubblewrap sandbox.

A limit on memory holds for one process, and only for what it maps. So the code may start threads
but no process, and may not use the kinds of shared memory that outlive a mapping.
"""

from __future__ import annotations

import errno
import platform
import struct

_ARCHITECTURES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}  # column, and audit's id
_CLONE = (56, 220)
_CLONE3 = (435, 435)
_REFUSED = {
    "fork": (57, None),
    "vfork": (58, None),
    "memfd_create": (319, 279),
    "memfd_secret": (447, 447),
    "shmget": (29, 194),
    "msgget": (68, 186),
    "semget": (64, 190),
    "mq_open": (240, 180),
    # An idle sandbox is paused by a signal to its group, which it must not leave or undo.
    "setsid": (112, 157),
    "setpgid": (109, 154),
    "timer_create": (222, 107),
    # Parts of the kernel that no calculation needs.
    "unshare": (272, 97),
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
    "ptrace": (101, 117),
    "bpf": (321, 280),
    "perf_event_open": (298, 241),
    "userfaultfd": (323, 282),
    "io_uring_setup": (425, 425),
}

_LOAD = 0x20
_IF_EQUAL = 0x15
_IF_AT_LEAST = 0x35
_IF_ANY_BIT = 0x45
_RETURN = 0x06
_NUMBER = 0  # offsets in the kernel's `seccomp_data`
_ARCHITECTURE = 4
_FIRST_ARGUMENT = 16
_ALLOW = 0x7FFF0000
_FAIL = 0x00050000
_X32 = 0x40000000
_CLONE_THREAD = 0x10000


def is_supported() -> bool:
    return platform.machine() in _ARCHITECTURES


def seccomp_program() -> bytes:
    column, architecture = _ARCHITECTURES[platform.machine()]
    refuse = _step(_RETURN, _FAIL | errno.EPERM)
    steps = [_step(_LOAD, _ARCHITECTURE), _step(_IF_EQUAL, architecture, skip_if_so=1), refuse]
    steps += [_step(_LOAD, _NUMBER), _step(_IF_AT_LEAST, _X32, skip_if_not=1), refuse]
    for numbers in _REFUSED.values():
        number = numbers[column]
        if number is not None:
            steps += [_step(_IF_EQUAL, number, skip_if_not=1), refuse]
    # A filter cannot read the flags of clone3. Told that there is none, the C library uses clone.
    steps += [_step(_IF_EQUAL, _CLONE3[column], skip_if_not=1)]
    steps += [_step(_RETURN, _FAIL | errno.ENOSYS)]
    steps += [_step(_IF_EQUAL, _CLONE[column], skip_if_not=3), _step(_LOAD, _FIRST_ARGUMENT)]
    steps += [_step(_IF_ANY_BIT, _CLONE_THREAD, skip_if_so=1), refuse, _step(_RETURN, _ALLOW)]
    return b"".join(steps)


def _step(operation: int, value: int, skip_if_so: int = 0, skip_if_not: int = 0) -> bytes:
    return struct.pack("HBBI", operation, skip_if_so, skip_if_not, value)
