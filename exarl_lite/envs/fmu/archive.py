"""Reads what an FMU's file says about its model, and refuses a file that cannot be run here."""

from __future__ import annotations

import zipfile
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from exarl_lite.envs.fmu.messages import Binary
from exarl_lite.errors import UsageError

_DESCRIPTION = "modelDescription.xml"


class Model(NamedTuple):
    path: Path
    binary: Binary
    variables: dict[str, Any]  # FMPy's, by name
    start: float
    tolerance: float | None


def damaged(path: Path, cause: object) -> UsageError:
    return UsageError(
        f"The FMU {path} is damaged, or is no FMU: {str(cause).rstrip('.')}. "
        "Copy or export it again."
    )


def read_model(path: Path) -> Model:
    try:
        import fmpy
    except ModuleNotFoundError:
        raise UsageError('An FMU needs FMPy, from the fmu extra: pip install ".[fmu]".') from None
    try:
        with zipfile.ZipFile(path) as archive:
            files = archive.namelist()
        if _DESCRIPTION not in files:
            raise ValueError(f"it has no {_DESCRIPTION} at its top")
        # Many tools break some rule of the standard, and their models run all the same.
        description = fmpy.read_model_description(path, validate=False)
    except PermissionError as error:
        raise UsageError(f"The FMU {path} cannot be read: {error.strerror}.") from None
    except Exception as error:  # FMPy raises plain exceptions
        raise damaged(path, error) from None
    if description.fmiVersion.startswith("1"):
        raise UsageError(f"The FMU {path} follows FMI 1. Export it again for FMI 2 or FMI 3.")
    experiment = description.defaultExperiment
    start, tolerance = (getattr(experiment, name, None) for name in ("startTime", "tolerance"))
    return Model(
        path,
        _binary(path, description, files),
        {variable.name: variable for variable in description.modelVariables},
        float(start or 0),
        float(tolerance) if tolerance else None,
    )


def _binary(path: Path, description: Any, files: list[str]) -> Binary:
    """Co-simulation comes first, because it has the solver that the model's author chose."""
    import fmpy

    version = int(description.fmiVersion[0])
    interfaces = [x for x in (description.coSimulation, description.modelExchange) if x is not None]
    if not interfaces:
        raise UsageError(
            f"The FMU {path} offers neither co-simulation nor model exchange. "
            "Export it again for one of those."
        )
    platforms = [fmpy.platform] * (version == 2) + [fmpy.platform_tuple]
    wanted = [
        (f"binaries/{platform}/{x.modelIdentifier}{fmpy.sharedLibraryExtension}", x)
        for x in interfaces
        for platform in platforms
    ]
    for file, interface in wanted:
        if file in files:
            return Binary(
                version,
                interface is description.coSimulation,
                interface.modelIdentifier,
                description.guid,
                file,
                description.numberOfContinuousStates,
                description.numberOfEventIndicators,
                bool(getattr(interface, "needsCompletedIntegratorStep", False)),
            )
    parts = [PurePosixPath(file).parts for file in files]
    others = ", ".join(sorted({x[1] for x in parts if len(x) > 2 and x[0] == "binaries"}))
    cure = "Export it again on this platform, or for it."
    if any(file.startswith("sources/") and file.endswith(".c") for file in files):
        cure += f" Or compile the sources that it holds: fmpy compile {path}"
    raise UsageError(
        f"The FMU {path} has no binary for this platform, which would be {wanted[0][0]}. "
        f"It has {f'binaries for {others}' if others else 'no binaries at all'}. {cure}"
    )
