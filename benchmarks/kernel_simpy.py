"""Two SimPy processes pass argv[1] messages to and fro. kernel_flyshark.py does the same."""

import sys

import simpy


def ping(there, back, rounds):
    count = 0
    for _ in range(rounds):
        there.put(count + 1)  # the store is unbounded, so neither side waits for its put
        count = yield back.get()
    return count


def pong(there, back):
    while True:
        back.put((yield there.get()) + 1)


environment = simpy.Environment()
there, back = simpy.Store(environment), simpy.Store(environment)
environment.process(pong(there, back))
print(environment.run(environment.process(ping(there, back, int(sys.argv[1]) // 2))), "messages")
