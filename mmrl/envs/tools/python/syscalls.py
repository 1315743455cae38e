"""The sandbox's seccomp filter: the system calls that would get around its limits, as a BPF program."""

import errno
import platform
import struct

from mmrl.errors import InputError

_ARCHITECTURES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}  # as in linux/audit.h
# Each call's number on those two.
_DENIED = {
    # Other processes, each of which would have a memory limit of its own
    "fork": (57, None),
    "vfork": (58, None),
    # A network namespace does not cover every kind of socket
    "socket": (41, 198),
    "io_uring_setup": (425, 425),
    # Memory that is in no address space
    "memfd_create": (319, 279),
    "memfd_secret": (447, 447),
    "shmget": (29, 194),
    "semget": (64, 190),
    "msgget": (68, 186),
    "mq_open": (240, 180),
    # New namespaces, in which it could mount a folder of any size
    "unshare": (272, 97),
    # The user's keyrings, and the sandbox's first process
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
    "ptrace": (101, 117),
    "process_vm_writev": (311, 271),
    # What no calculation needs
    "bpf": (321, 280),
    "perf_event_open": (298, 241),
    "userfaultfd": (323, 282),
}
_CLONE, _CLONE3, _CLONE_THREAD = (56, 220), 435, 0x10000
_X32_CALLS = 0x40000000  # from here on, x86-64 numbers its calls a second time

_LOAD, _IF_EQUAL, _IF_AT_LEAST, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x35, 0x45, 0x06
_NUMBER, _ARCHITECTURE, _FIRST_ARGUMENT = 0, 4, 16  # offsets in struct seccomp_data
_ALLOW, _FAIL, _KILL = 0x7FFF0000, 0x00050000, 0x80000000


def seccomp_filter() -> bytes:
    """Allows threads, and all calls but the `_DENIED`."""
    if (machine := platform.machine()) not in _ARCHITECTURES:
        raise InputError(f"The sandbox is for x86-64 and ARM64, and this machine is {machine}.")
    column, denied = list(_ARCHITECTURES).index(machine), _FAIL | errno.EPERM
    program = [
        _instruction(_LOAD, _ARCHITECTURE),
        _instruction(_IF_EQUAL, _ARCHITECTURES[machine], skip_if_true=1),
        _instruction(_RETURN, _KILL),
        _instruction(_LOAD, _NUMBER),
        _return_if(_IF_AT_LEAST, _X32_CALLS, denied),
        *(_return_if(_IF_EQUAL, own, denied) for numbers in _DENIED.values() if (own := numbers[column])),
        _return_if(_IF_EQUAL, _CLONE3, _FAIL | errno.ENOSYS),  # no filter can read its flags, so libc must use clone
        _instruction(_IF_EQUAL, _CLONE[column], skip_if_true=1),
        _instruction(_RETURN, _ALLOW),
        _instruction(_LOAD, _FIRST_ARGUMENT),
        _return_if(_IF_ANY_BIT, _CLONE_THREAD, _ALLOW),
        _instruction(_RETURN, denied),
    ]
    return b"".join(program)


def _instruction(code: int, value: int, skip_if_true: int = 0, skip_if_false: int = 0) -> bytes:
    return struct.pack("HBBI", code, skip_if_true, skip_if_false, value)


def _return_if(test: int, value: int, result: int) -> bytes:
    return _instruction(test, value, skip_if_false=1) + _instruction(_RETURN, result)
