"""From a folder of images to a clean one with cleanvision's defaults. It runs in an environment of its own."""

import shutil
import sys
from pathlib import Path

from cleanvision import Imagelab

_COPIES = ("exact_duplicates", "near_duplicates")
_JUNK = ("low_information", "blurry")


def main(source: str, destination: str) -> None:
    lab = Imagelab(source, verbose=False)
    lab.find_issues({issue: {} for issue in (*_COPIES, *_JUNK)}, n_jobs=2, verbose=False)
    issues = lab.issues
    unwanted = {path for issue in _JUNK for path in issues.index[issues[f"is_{issue}_issue"]]}
    for issue in _COPIES:
        for group in lab.info[issue]["sets"]:
            unwanted.update([path for path in group if path not in unwanted][1:])
    Path(destination).mkdir()
    for path in set(issues.index) - unwanted:
        shutil.copy(path, destination)


if __name__ == "__main__":
    main(*sys.argv[1:])
