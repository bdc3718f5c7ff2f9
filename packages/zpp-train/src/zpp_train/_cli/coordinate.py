"""`zpp coordinate`."""

import argparse
import signal
from collections.abc import Sequence

from zpp_train._cli.launch import UsageError
from zpp_train._elastic import lighthouse


def start(arguments: argparse.Namespace, argv: Sequence[str]) -> int:
    try:
        server = lighthouse.serve(arguments.listen)
    except ValueError as error:
        raise UsageError(error) from None
    print(
        f"Coordinating at {arguments.listen}. Whoever can reach that address can join the job, and "
        f"so read and change its weights.",
        flush=True,
    )
    try:
        while True:
            signal.pause()
    finally:
        server.shutdown()
