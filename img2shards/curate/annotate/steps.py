"""The two kinds of step: the built-in measures, and a function of the user's."""

import ast
import hashlib
import importlib
import inspect
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import pyarrow as pa

from img2shards.dataset.read.entries import ROW
from img2shards.errors import DamageError, Img2ShardsError, OptionError, UsageError
from img2shards.folder.shard.seal import measure_columns
from img2shards.images.measures import measure_stored
from img2shards.images.previews import open_rgb
from img2shards.records import CAPTION, HASH_NAMES, OUTPUT_COLUMNS, Measures

_RESERVED = frozenset({*OUTPUT_COLUMNS, *HASH_NAMES, ROW})

UserSample = dict[str, Any]


@dataclass(frozen=True)
class MeasuresStep:
    """Like any step, it prepares each sample on a thread, which gives None for a bad image, and then takes batches."""

    upright: bool
    cropped: bool
    """The images are squares that were cut, and not padded."""

    def prepare(self, image: bytes, metadata: dict[str, Any]) -> Measures | None:
        shape = metadata.get("original_width") or 0, metadata.get("original_height") or 0
        return measure_stored(image, shape if all(shape) and not self.cropped else None, upright=self.upright)

    def columns(self, batch: list[Measures]) -> pa.Table:
        return pa.table(measure_columns(batch))


@dataclass(frozen=True)
class UserStep:
    """It is pickled by name, so each process imports the module and sets the step up once."""

    name: str
    directory: str
    """Where the command was given, and the module may be."""
    upright: bool

    def prepare(self, image: bytes, metadata: dict[str, Any]) -> UserSample | None:
        try:
            decoded = open_rgb(image, upright=self.upright)
        except DamageError:
            return None
        caption = str(metadata.get(CAPTION) or "")
        return {"key": metadata["key"], "image": decoded, "caption": caption, "metadata": metadata}

    def columns(self, batch: list[UserSample]) -> pa.Table:
        function, keys = self._function, [sample["key"] for sample in batch]
        try:
            result = function([dict(sample) for sample in batch])
        except (Exception, SystemExit) as error:
            culprit, cause = _first_failure(function, batch) or (f"the samples {keys[0]} to {keys[-1]} together", error)
            raise _failed(f"The step {self.name} failed on {culprit}", cause) from cause
        return self._as_table(result, keys)

    @cached_property
    def _function(self) -> Callable[[list[UserSample]], object]:
        module_name, _, name = self.name.partition(":")
        if self.directory not in sys.path:
            sys.path.append(self.directory)
        try:
            found = getattr(importlib.import_module(module_name), name, None)
            function = found() if isinstance(found, type) else found
        except (Exception, SystemExit) as error:
            if isinstance(error, ModuleNotFoundError) and f"{module_name}.".startswith(f"{error.name}."):
                raise OptionError(
                    f"--step {self.name}: there is no module {module_name}. Run the command in the folder that has it, "
                    "or put that folder on PYTHONPATH."
                ) from None
            raise _failed(f"The step {self.name} could not be set up", error) from error
        if not callable(function):
            raise OptionError(f"--step {self.name}: {module_name} has no function {name}, nor a class with __call__.")
        return function  # type: ignore[no-any-return]

    def _as_table(self, result: object, keys: Sequence[str]) -> pa.Table:
        def refuse(finding: str) -> UsageError:
            return UsageError(
                f"The step {self.name} gave {finding}, for the {len(keys)} samples from {keys[0]}. It must give a dict "
                'of new columns, each with a value for every sample: {"score": [0.3, 0.9]}.'
            )

        if not isinstance(result, Mapping) or not result:
            raise refuse(f"{result!r:.60}")
        columns = {}
        for name, values in result.items():
            if not isinstance(name, str) or not name or name.lower() in _RESERVED:
                raise refuse(f"a column named {name!r}, which it cannot have")
            try:
                columns[name] = _as_array(values)
            except (pa.ArrowException, TypeError, OverflowError) as error:
                raise refuse(f"a column {name} that parquet cannot hold ({error})") from error
            if len(columns[name]) != len(keys):
                raise refuse(f"{len(columns[name])} values in the column {name}")
        return pa.table(columns)


Step = MeasuresStep | UserStep


def _source_file(module: str, root: Path) -> Path | None:
    """Found without importing it, which may load a model."""
    path = module.replace(".", "/")
    return next((file for file in (root / f"{path}.py", root / path / "__init__.py") if file.is_file()), None)


def _imported(tree: ast.AST, file: Path, root: Path) -> Iterator[Path | None]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (_source_file(alias.name, root) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names = (
                ".".join(filter(None, (node.module, name))) for name in ("", *(alias.name for alias in node.names))
            )
            yield from (_source_file(name, file.parents[node.level - 1] if node.level else root) for name in names)


def code_digest(step: str) -> str:
    """Of the step's module and those beside it that it imports. Comments and layout do not count, nor do libraries."""
    module, _, name = step.partition(":")
    sources, root = [], next((Path(each) for each in (*sys.path, ".") if _source_file(module, Path(each))), None)
    with suppress(OSError, SyntaxError, TypeError, AttributeError):  # Setting the step up reports those better.
        if module == "__main__":
            sources.append(inspect.getsource(getattr(sys.modules[module], name)))
        elif root:
            files = [_source_file(module, root)]
            for file in filter(None, files):
                sources.append(ast.unparse(tree := ast.parse(file.read_bytes())))
                if "site-packages" not in root.parts:
                    files += [each for each in dict.fromkeys(_imported(tree, file, root)) if each not in files]
    return hashlib.sha256(repr(sources).encode()).hexdigest()[:32]


def _as_array(values: Any) -> pa.Array:
    """From a list, a numpy array or a torch tensor. The rows of a matrix, such as embeddings, become lists."""
    if hasattr(values, "detach"):
        values = (values.float() if values.is_floating_point() else values).numpy(force=True)
    return pa.array(list(values) if getattr(values, "ndim", 1) > 1 else values)


def _first_failure(
    function: Callable[[list[UserSample]], object], batch: list[UserSample]
) -> tuple[str, BaseException] | None:
    """Find the sample that a batch failed on, by trying each alone."""
    for sample in batch:
        try:
            function([sample])
        except (Exception, SystemExit) as error:
            error.__suppress_context__ = error.__cause__ is None
            return f"sample {sample['key']}", error
    return None


def _failed(what: str, error: BaseException) -> Img2ShardsError:
    """The traceback goes as text, since it has to cross from a worker."""
    trace = "".join(traceback.format_exception(error)).rstrip()
    return Img2ShardsError(f"{what}:\n{trace}\nFinished shards keep their columns, and the same command goes on.")
