"""The parts that need no GPU. Each can also be run as a module of its own."""

from benchmarks.speeds.scaling import actors, evaluation, transports, waiting

for part in (transports, waiting, evaluation, actors):
    part.main()
