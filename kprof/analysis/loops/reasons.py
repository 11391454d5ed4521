"""The reasons that a loop can have for being scalar code."""

import enum


class Obstacle(enum.Enum):
    """Why a loop ran scalar code. The values are the summary's `reasons`, weightiest first."""

    CALL = "call"
    INNER_LOOP = "inner-loop"
    RECURRENCE = "recurrence"
    MIN_MAX = "min-max"
    EARLY_EXIT = "early-exit"
    BRANCH = "branch"
    INTEGER_DIVISION = "integer-division"
    INDIRECT_INDEX = "indirect-index"
    COMPUTED_INDEX = "computed-index"
    STRIDE = "stride"
    SHORT_LOOP = "short-loop"
    ZERO_CHECK = "zero-check"
    SUM = "sum"
    SUM_IN_ARRAY = "sum-in-array"
    WRAPAROUND = "wraparound"
    OVERLAP = "overlap"
    NO_GAIN = "no-gain"
