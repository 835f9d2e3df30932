"""Stop a write at each of its file operations in turn, as `kill -9` or a full disk would."""

import errno
import os
import shutil
from contextlib import contextmanager
from unittest import mock

CHANGES = ("replace", "link", "symlink", "unlink", "rmdir")


def visible(folder):
    """What any program finds in a folder: each file that is not hidden, with its bytes."""
    files = {}
    for above, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        for path in (os.path.join(above, name) for name in names if not name.startswith(".")):
            if os.path.isfile(path):
                with open(path, "rb") as file:
                    files[os.path.relpath(path, folder)] = file.read()
    return files


@contextmanager
def before_each(operations, action):
    """Call `action(path)` before each of these operations, but for those that it makes itself."""
    busy = []

    def watched(operation):
        def call(*arguments, **options):
            if not busy:
                busy.append(True)
                try:
                    action(arguments[0])
                finally:
                    busy.clear()
            return operation(*arguments, **options)

        return call

    with mock.patch.multiple(os, **{name: watched(getattr(os, name)) for name in operations}):
        yield


def states_when_killed(folder, write, keep, wanted=lambda path: True):
    """Run `write`, and return a copy of each state that a kill would have left `folder` in.

    A killed process changes nothing more, so that is the folder as it is before an operation. The
    copies are hard links, so a write in place would show in them too.
    """
    copies = []

    def copy(path):
        if wanted(str(path)):
            copies.append(keep / str(len(copies)))
            shutil.copytree(folder, copies[-1], symlinks=True, copy_function=os.link)

    with before_each(CHANGES, copy):
        write()
    return copies


@contextmanager
def disk_full_after(count):
    """After that many operations, all that takes space fails. A rename over a file takes none."""
    left, replace = [count], os.replace

    def spend(path):
        left[0] -= 1
        if left[0] < 0:
            raise OSError(errno.ENOSPC, "No space left on device", str(path))

    def replacing(source, target):
        if not os.path.lexists(target):
            spend(target)
        replace(source, target)

    def mkdir(path, *arguments, mkdir=os.mkdir):
        if not os.path.lexists(path):
            spend(path)
        mkdir(path, *arguments)

    renames = mock.patch.multiple(os, replace=replacing, mkdir=mkdir)
    with before_each(("link", "symlink"), spend), renames:
        yield
