import sys
from pathlib import Path

if not __package__:  # `python driver/` puts this folder on the path, not the one that holds it
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

from driver.main import run

if __name__ == "__main__":
    run()
