"""Lines of a Markdown table."""


def header(*titles: str, left: int) -> str:
    """The first `left` columns hold words, and the rest figures, which are set to the right."""
    return f"{row(*titles)}\n|{'---|' * left}{'--:|' * (len(titles) - left)}"


def row(*cells: str) -> str:
    return f"| {' | '.join(cell.replace('|', '/') for cell in cells)} |"
