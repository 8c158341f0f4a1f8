"""Makes system calls under filters, each in a fork. Reads a list of trials as JSON, and prints their errnos."""

import ctypes
import json
import mmap
import os
import sys

libc = ctypes.CDLL(None, use_errno=True)
NO_NEW_PRIVS, SECCOMP = 38, 22


def install(program):
    code = ctypes.create_string_buffer(program, len(program))
    header = (ctypes.c_ulong * 2)(len(program) // 8, ctypes.addressof(code))
    assert not libc.prctl(NO_NEW_PRIVS, *map(ctypes.c_long, (1, 0, 0, 0)))
    assert not libc.prctl(SECCOMP, ctypes.c_long(2), header)


def call(number, arguments):
    if arguments == "i386":
        code = mmap.mmap(-1, 8, prot=mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC)
        code.write(b"\xb8" + number.to_bytes(4, "little") + b"\xcd\x80\xc3")  # mov eax; int 0x80; ret
        return max(0, -ctypes.CFUNCTYPE(ctypes.c_int)(ctypes.addressof(ctypes.c_char.from_buffer(code)))())
    failed = libc.syscall(*map(ctypes.c_long, [number, *arguments, 0, 0, 0, 0, 0, 0][:7])) < 0
    return ctypes.get_errno() if failed else 0


def trial(filters, number, arguments):
    if not (pid := os.fork()):
        result = 255
        try:
            for program in filters:
                install(bytes.fromhex(program))
            result = call(number, arguments)
        finally:
            os._exit(result)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


print(json.dumps([trial(*each) for each in json.load(sys.stdin)]))
