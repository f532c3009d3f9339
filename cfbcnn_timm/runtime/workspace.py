"""The work directory, which holds the caches and checkpoints that a run resumes from."""

import shutil
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from .distributed import DistributedContext
from .errors import UserError
from .files import TEMPORARY_SUFFIX, write_text

WORK_DIRECTORY_NAME = ".cfbcnn-work"


@contextmanager
def lock_work_directory(output_directory: Path, context: DistributedContext) -> Iterator[Path]:
    """Lock `output_directory` against other runs, check that every rank sees it, and yield its work directory."""
    work_directory = output_directory / WORK_DIRECTORY_NAME
    token_path = work_directory / f"{context.run_on_main(uuid.uuid4).hex}.token"
    with ExitStack() as stack:
        if context.is_main:
            try:
                work_directory.mkdir(parents=True, exist_ok=True)
                stack.enter_context(FileLock(work_directory / "lock", blocking=False))
            except Timeout:
                raise UserError(f"another run is using {output_directory}; wait, or choose another --out") from None
            except OSError as error:
                raise UserError(f"cannot write to {output_directory}: {error.strerror}") from error
            for path in [*output_directory.rglob(f".*{TEMPORARY_SUFFIX}"), *work_directory.glob("*.token")]:
                path.unlink()
            write_text(token_path, "")
        context.wait_for_everyone()
        if ranks_without_access := context.all_gather([] if token_path.is_file() else [context.rank]):
            raise UserError(
                f"ranks {ranks_without_access} do not see the same {output_directory} as rank 0; "
                "put --out on a shared file system"
            )
        yield work_directory


def remove_directory(directory: Path, context: DistributedContext) -> None:
    """Delete `directory` once every rank has finished with it."""
    context.wait_for_everyone()
    context.run_on_main(lambda: shutil.rmtree(directory, ignore_errors=True))
