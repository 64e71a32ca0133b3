"""Where the service and its workers say what happens: one line each, on standard error."""

import logging


def start_journal() -> None:
    logging.basicConfig(format="%(asctime)s %(name)s: %(message)s", level=logging.WARNING)
    logging.getLogger("tuner").setLevel(logging.INFO)
