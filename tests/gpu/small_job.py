"""Multiplies 512 x 512 matrices for SECONDS, from its first line of input. Prints the rate."""

import sys
import time

import torch


def multiply(matrix, seconds):
    started, products = time.monotonic(), 0
    while time.monotonic() - started < seconds:
        for _ in range(100):
            matrix @ matrix
        torch.cuda.synchronize()
        products += 100
    return products / (time.monotonic() - started)


if __name__ == "__main__":
    own = torch.rand(512, 512, device="cuda")
    multiply(own, 0.5)
    print("ready", flush=True)
    sys.stdin.readline()
    print(multiply(own, float(sys.argv[1])), flush=True)
