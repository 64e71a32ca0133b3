"""What docker-compose.yml starts, from local programs, until Ctrl-C. Nothing is kept."""

import argparse
import signal
import sys
from contextlib import ExitStack, suppress

from scripts.cluster.postgres import Postgres, find_postgres
from scripts.cluster.program import listens
from scripts.cluster.rabbitmq import RabbitMq, find_rabbitmq
from scripts.cluster.service import Server, Worker, scratch_folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--workers", type=int, default=2)
    arguments = parser.parse_args()
    if not (find_postgres() and find_rabbitmq()):
        sys.exit(
            "install PostgreSQL and RabbitMQ first: apt-get install postgresql rabbitmq-server"
        )
    if listens(arguments.port):
        sys.exit(f"port {arguments.port} is taken; choose another with --port")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), ExitStack() as running:
        folder = running.enter_context(scratch_folder())
        database = running.enter_context(Postgres(folder))
        broker = {"TUNER_BROKER": running.enter_context(RabbitMq(folder)).url}
        for _ in range(arguments.workers):
            running.enter_context(Worker(folder, broker))
        settings = broker | {"TUNER_DB": database.new_database()}
        server = running.enter_context(Server(folder, settings, arguments.port))
        print(f"The dashboard is at {server.url}/ and the programs' output in {folder}. Try:")
        print(f"  tuner tune dense m=128 n=768 k=768 --server {server.url}", flush=True)
        signal.pause()


if __name__ == "__main__":
    main()
