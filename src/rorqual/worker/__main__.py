"""One rank's process: `python -m rorqual.worker ASSIGNMENT_FILE RANK PIPE_FD`."""

import gc
import logging
import sys
import threading
from pathlib import Path

from msgspec.structs import replace

from rorqual.errors import ConfigError
from rorqual.protocol import wire
from rorqual.protocol.worker_messages import Assignment, Checked, Failed
from rorqual.worker.parent import ParentLink, die_with_parent, watch_parent

log = logging.getLogger("rorqual.worker")


def main(assignment_file: Path, rank: int, pipe: int) -> None:
    die_with_parent()
    launch = watch_parent()
    assignment = _read(assignment_file)
    parent = ParentLink(assignment, rank, pipe)
    try:
        parent.progress("importing torch")
        gc.disable()  # imports make many objects that stay, and collections would scan them
        from rorqual.worker import rank as life  # slow, and it may fail

        gc.freeze()
        gc.enable()
        if assignment.check:
            parent.progress("checking the devices")
            life.check_rank(assignment, rank)
        if assignment.spare:
            life.prepare_rank(assignment, rank, parent.progress)
        parent.tell(Checked(rank, life.uses_gpu(assignment)))
        store = launch.result()
        assignment = _read(assignment_file.with_name("launch"))
        if rendezvous := assignment.rendezvous:
            assignment = replace(assignment, rendezvous=replace(rendezvous, store_fd=store))
        parent.progress("opening the device")
        life.run_rank(assignment, rank, parent)
    except ConfigError as error:
        parent.tell(Failed(str(error), refused=True))
    except Exception as error:
        log.exception("the worker failed")
        reason = str(error).strip().partition("\n")[0].encode(errors="replace").decode()
        kind = type(error).__name__
        no_memory = kind.endswith("MemoryError") or "out of memory" in reason
        parent.tell(Failed(f"rank {rank} raised {kind}: {reason}", out_of_memory=no_memory))
    # Wait to be killed: exiting would make every other rank fail too, and bury the cause.
    threading.Event().wait()


def _read(path: Path) -> Assignment:
    return wire.decoder(Assignment).decode(path.read_bytes())


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
