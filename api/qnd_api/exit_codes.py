"""What a task's exit code tells whoever runs it."""

SUCCESS = 0
FAILURE = 1
USAGE = 2
# EX_TEMPFAIL: the task lost a peer or stalled, and another attempt may well succeed.
TRANSIENT = 75
# Shells and container runtimes report death by signal N as 128 + N.
SIGNAL_BASE = 128
# The reader of the output has gone. Windows has no name for the signal.
BROKEN_PIPE = 141
# Told to stop by SIGTERM. The leader has saved by then.
TERMINATED = 143
# How a program ends when it loses a peer: TensorFlow aborts it, or it gives up.
PEER_LOST = (SIGNAL_BASE + 6, TRANSIENT)


def is_transient(exit_code: int) -> bool:
    """Whether the exit blames the surroundings and not the program."""
    return exit_code == TRANSIENT or SIGNAL_BASE < exit_code <= SIGNAL_BASE + 64


def blame_rank(code: int) -> int:
    """Lowest for the likeliest cause. A kill is first: a lost peer may bring on any error."""
    return 2 + PEER_LOST.index(code) if code in PEER_LOST else int(not is_transient(code))


def as_in_a_shell(code: int) -> int:
    """Of a child's exit code, or the signal that has killed it, negated."""
    return SIGNAL_BASE - code if code < 0 else code
