#!/usr/bin/env python3
"""Makes a tun device that gives every packet back after a delay, and loses none.

Usage: delay.py DEVICE MILLISECONDS
It works where the kernel has no netem, and goes into the background once the device is there.
"""

import fcntl
import os
import select
import struct
import sys
import time
from collections import deque

# From linux/if_tun.h. With offloads a packet holds up to 64 KiB, so that Python keeps up.
TUNSETIFF, TUNSETOFFLOAD = 0x400454CA, 0x400454D0
IFF_TUN, IFF_NO_PI, IFF_VNET_HDR = 0x0001, 0x1000, 0x4000
TUN_F_CSUM, TUN_F_TSO4 = 0x01, 0x02
LONGEST_PACKET = 65 << 10


def echo(tun: int, delay: float) -> None:
    in_flight: deque[tuple[float, bytes]] = deque()
    while True:
        patience = max(in_flight[0][0] - time.monotonic(), 0) if in_flight else None
        if select.select([tun], [], [], patience)[0]:
            in_flight.append((time.monotonic() + delay, os.read(tun, LONGEST_PACKET)))
        while in_flight and in_flight[0][0] <= time.monotonic():
            os.write(tun, in_flight.popleft()[1])


def main() -> None:
    device, milliseconds = sys.argv[1:]
    tun = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(tun, TUNSETIFF, struct.pack("16sH22x", device.encode(), IFF_TUN | IFF_NO_PI | IFF_VNET_HDR))
    fcntl.ioctl(tun, TUNSETOFFLOAD, TUN_F_CSUM | TUN_F_TSO4)
    if os.fork() == 0:
        echo(tun, float(milliseconds) / 1e3)


if __name__ == "__main__":
    main()
