"""Variations of an FMU's file, and the arguments of the tank in tank.c."""

import re
import zipfile

TANK = {"inputs": {"u": [-1, 1]}, "outputs": ["tank.level"], "step": 1, "duration": 4}
SEGFAULT, ABORT, EXIT, HANG, NAN, ERROR, DISCARD, TERMINATE, CRASH_AT_THE_END = range(1, 10)


def rewritten(fmu, target, text=lambda xml: xml, name=lambda file: file):
    with zipfile.ZipFile(fmu) as old, zipfile.ZipFile(target, "w") as new:
        for file in old.namelist():
            data = old.read(file)
            new.writestr(name(file), text(data.decode()) if file.endswith(".xml") else data)
    return target


def for_model_exchange(fmu, folder):
    pattern = re.compile(r"<CoSimulation[^>]*/>|<CoSimulation.*</CoSimulation>", re.S)
    return rewritten(fmu, folder / f"exchange-{fmu.name}", lambda xml: pattern.sub("", xml))


def with_reward(fmu, folder):
    """The tank's reward is then 10 times its level."""
    return rewritten(fmu, folder / "rewarded.fmu", lambda xml: xml.replace('"gain"', '"reward"'))
