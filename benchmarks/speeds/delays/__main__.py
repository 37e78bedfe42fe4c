"""Each part can also be run as a module of its own."""

from benchmarks.speeds.delays import slow_solver, start_up

for part in (slow_solver, start_up):  # in this order, as the second keeps to one core
    part.main()
