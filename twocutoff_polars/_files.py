"""Writing a file so that a reader sees either the old one or the whole of the new one."""

import os
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def replacing(path: str | os.PathLike[str], scratch: Path | None = None) -> Iterator[Path]:
    """Gives a temporary file, which takes the place and the permissions of `path` once it is whole and on disk."""
    path = Path(path).expanduser().resolve()  # a link stays a link
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = (scratch or path.parent) / f".{path.name}.{uuid.uuid4().hex}.tmp"
    earlier = path.stat() if path.exists() else None
    try:
        if earlier:
            temporary.touch(0o600)  # so that a private file's new content is private from the start
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        if earlier:
            with suppress(PermissionError, AttributeError):  # only members may give a file to a group
                os.chown(temporary, -1, earlier.st_gid)
                os.chown(temporary, earlier.st_uid, -1)  # and only root to a user
            temporary.chmod(stat.S_IMODE(earlier.st_mode))
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
