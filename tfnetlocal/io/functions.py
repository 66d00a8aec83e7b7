"""A user's own Python function, named on the command line as FILE.py:FUNCTION.

A process pool requires that a child process can import the file, but its name may be invalid as a
module name, or collide with another module. Its module is therefore `<this module>.<the file's
path in hexadecimal>`. Unpickling one of its functions imports this module first, which installs
the finder for such names.
"""

import functools
import multiprocessing
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from tfnetlocal.core.errors import InputError, require_choice
from tfnetlocal.core.storage.json_files import require_file

_MAX_SOURCE_BYTES = 16 << 20

# Only a module with a `__path__` can have submodules.
__path__: list[str] = []


def is_function_spec(text: str) -> bool:
    """Whether `text` has the form FILE.py:FUNCTION, or is a FILE.py that lacks its function."""
    return bool(re.fullmatch(r".+\.py(:\w*)?", text))


def load_function(text: str) -> Callable[..., Any]:
    """Run FILE.py as an import would, and return its FUNCTION.

    The user's code has its stdout redirected to stderr, and any exception that it raises becomes an
    `InputError` that names the line.
    """
    stem, _, selector = text.rpartition(".py")
    file = require_file(f"{stem}.py", _MAX_SOURCE_BYTES)
    name = selector.removeprefix(":")
    if not name:
        raise InputError(f"Say which function of {file} to call: {file}:FUNCTION.")
    # As under `python FILE.py`, it may import the modules in its directory.
    sys.path.append(str(file.resolve().parent))
    module = ModuleType(f"{__name__}.{os.fsencode(file.resolve()).hex()}")
    sys.modules[module.__name__] = module
    with _guard_user_code(file):
        _execute_source(module)
    namespace = vars(module)
    function_names = [key for key, value in namespace.items() if callable(value)]
    require_choice(f"function of {file}", name, function_names)

    @functools.wraps(namespace[name])
    def call_function(*args: object, **kwargs: object) -> object:
        with _guard_user_code(file):
            return namespace[name](*args, **kwargs)

    return call_function


@contextmanager
def _guard_user_code(file: Path) -> Iterator[None]:
    try:
        with redirect_stdout(sys.stderr):
            yield
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        filename = str(file.resolve())
        line_numbers = [frame.lineno for frame in frames if frame.filename == filename]
        location = f"{file}, line {line_numbers[-1]}" if line_numbers else str(file)
        prefix = "" if isinstance(error, InputError) else f"{type(error).__name__}: "
        raise InputError(f"{location}: {prefix}{error}") from error


def _execute_source(module: ModuleType) -> None:
    file = Path(os.fsdecode(bytes.fromhex(module.__name__.rpartition(".")[2])))
    module.__file__ = str(file)
    exec(compile(file.read_bytes(), file, "exec"), vars(module))


class _ChildProcessImporter(MetaPathFinder, Loader):
    """Imports a user module in a child process. The parent has it in `sys.modules` already."""

    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name.rpartition(".")[0] == __name__ else None

    def exec_module(self, module: ModuleType) -> None:
        # The command's stdout is reserved for its result.
        sys.stdout = sys.stderr
        # A pool at the file's top level would start recursively. In a daemon it raises an
        # AssertionError instead, which leaves the definitions that the parent had at that line.
        process = multiprocessing.current_process()
        was_daemon = process.daemon
        process.daemon = True
        try:
            with suppress(AssertionError):
                _execute_source(module)
        finally:
            process.daemon = was_daemon


sys.meta_path.append(_ChildProcessImporter())
