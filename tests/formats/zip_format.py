"""An output format in one file: each shard is a zip archive. test_plugins.py installs it as a package of its own."""

import itertools
import zipfile

from img2shards.formats import ArchiveFormat, Location, StoredSample, checksum


class ZipFormat(ArchiveFormat):
    name = "zip"
    suffix = ".zip"

    def write_samples(self, samples, file):
        with zipfile.ZipFile(file, "w") as archive:
            for sample in samples:
                members = sample.members()
                for extension, data in members.items():
                    # A ZipInfo has a fixed date, so the same samples give the same bytes.
                    archive.writestr(zipfile.ZipInfo(f"{sample.key}.{extension}"), data)
                yield Location(checksum(members))

    def read_samples(self, file, on_damage):
        try:
            archive = zipfile.ZipFile(file)
        except zipfile.BadZipFile:
            on_damage("is not a whole zip archive")
            return
        for key, names in itertools.groupby(archive.namelist(), lambda name: name.partition(".")[0]):
            try:
                yield StoredSample(key, {name.partition(".")[2]: archive.read(name) for name in names})
            except zipfile.BadZipFile:
                on_damage(f"has a damaged sample {key}")


FORMAT = ZipFormat()
