"""Two coroutines on two contexts pass argv[1] messages to and fro. kernel_simpy.py does the same."""

import sys

from flyology_sim.kernel.core import Kernel
from flyology_sim.kernel.waiting import Mailbox


async def ping(there, back, rounds):
    count = 0
    for _ in range(rounds):
        there.put(count + 1)
        count = await back.get()
    return count


async def pong(there, back):
    while True:
        back.put(await there.get() + 1)


with Kernel() as kernel:
    there, back = Mailbox(kernel), Mailbox(kernel)
    kernel.context("pong").spawn(pong(there, back))
    print(kernel.run(ping(there, back, int(sys.argv[1]) // 2), "ping"), "messages")
