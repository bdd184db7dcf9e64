"""The program of a child process that parses files.

It loads the libraries once, and forks for each file. So a file costs milliseconds to start on, has the limits to
itself, and is never in the memory of the process that parses another caller's.
"""

import contextlib
import os
import resource
import signal
import sys
from multiprocessing.connection import Connection

import msgspec

from midspan.shared.documents.document import Document, Unreadable, check_length
from midspan.shared.documents.docx import read_docx
from midspan.shared.documents.parsers import Task
from midspan.shared.documents.pdf import read_pdf
from midspan.shared.protocol.errors import is_out_of_memory

_READERS = {"pdf": read_pdf, "docx": read_docx}


def serve() -> None:
    """Ends when a fork does not answer, with the number of the signal that ended it."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    connection = Connection(sys.stdin.fileno())
    connection.send_bytes(b"started")
    while connection.poll(None):
        fork = os.fork()
        if fork == 0:
            task = msgspec.msgpack.decode(connection.recv_bytes(), type=Task)
            _impose_limits(task)
            connection.send_bytes(msgspec.msgpack.encode(_read(task)))
            os._exit(0)
        _, status = os.waitpid(fork, 0)
        if status:
            sys.exit(abs(os.waitstatus_to_exitcode(status)))


def _impose_limits(task: Task) -> None:
    with contextlib.suppress(ValueError, OSError):  # The system's own limit is lower, or it has none of this kind.
        resource.setrlimit(resource.RLIMIT_DATA, (task.memory, task.memory))
    signal.setitimer(signal.ITIMER_PROF, task.seconds)
    signal.setitimer(signal.ITIMER_REAL, 10 * task.seconds + 60)  # A parser that hangs uses no processor time.


def _read(task: Task) -> Document | str:
    try:
        document = _READERS[task.format](task.data)
        check_length(len(document.text))
    except Unreadable as error:
        return str(error)
    except RecursionError:
        return "it is nested too deeply"
    except Exception as error:  # A damaged file can make zipfile, zlib or the XML parser raise almost anything.
        if is_out_of_memory(error):
            return f"reading it takes over the limit of {task.memory >> 20} MiB of memory"
        return f"it is a damaged {task.format.upper()}"
    return document


if __name__ == "__main__":
    serve()
