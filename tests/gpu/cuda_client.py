"""Takes COUNT blocks of MIB on the first visible card, says how many it got, and holds them."""

import ctypes
import os
import sys

OUT_OF_MEMORY = 2


def check(status):
    if status:
        sys.exit(f"CUDA error {status}")


if __name__ == "__main__":
    count, mib = map(int, sys.argv[1:])
    if user := os.environ.get("CLIENT_USER"):
        os.setuid(int(user))
    cuda = ctypes.CDLL("libcuda.so.1")
    device, context = ctypes.c_int(), ctypes.c_void_p()
    check(cuda.cuInit(0))
    check(cuda.cuDeviceGet(ctypes.byref(device), 0))
    check(cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), device))
    check(cuda.cuCtxSetCurrent(context))
    taken = 0
    while taken < count:
        status = cuda.cuMemAlloc_v2(ctypes.byref(ctypes.c_uint64()), ctypes.c_size_t(mib * 2**20))
        if status == OUT_OF_MEMORY:
            break
        check(status)
        taken += 1
    print(taken, flush=True)
    sys.stdin.read()
