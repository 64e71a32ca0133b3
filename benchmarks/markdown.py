"""Prints tables as the docs hold them."""


def print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_header(label: str, *numbers: str) -> None:
    print_row(label, *numbers)
    print_row("---", *["---:"] * len(numbers))
