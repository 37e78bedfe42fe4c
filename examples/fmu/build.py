"""Compiles heater.c and packs it as heater.fmu, beside this file. It needs a C compiler and FMPy.

python examples/fmu/build.py
"""

import subprocess
import tempfile
import zipfile
from pathlib import Path

import fmpy

HERE = Path(__file__).parent
HEADERS = Path(fmpy.__file__).with_name("c-code")


def build(
    fmu=HERE / "heater.fmu", source=HERE / "heater.c", description=HERE / "modelDescription.xml"
):
    with tempfile.TemporaryDirectory() as scratch:
        library = Path(scratch, source.stem + fmpy.sharedLibraryExtension)
        flags = ["-O2", "-shared", "-fPIC", "-I", HEADERS]
        subprocess.run(["cc", *flags, source, "-o", library, "-lm"], check=True)
        with zipfile.ZipFile(fmu, "w") as archive:
            # A fixed date, so that the same sources give the same file.
            for name, file in (
                ("modelDescription.xml", description),
                (f"binaries/{fmpy.platform}/{library.name}", library),
            ):
                archive.writestr(zipfile.ZipInfo(name), file.read_bytes(), zipfile.ZIP_DEFLATED)
    return fmu


if __name__ == "__main__":
    print(f"Wrote {build()}")
