"""Sizes as expressions over Dims.

Code that is written for integers runs on a `SymInt` unchanged. Arithmetic builds an expression. A
comparison is decided at the sizes that are being assumed, and leaves a guard, so whatever the code
makes holds for all sizes that pass its guards.
"""

from fuseplan.symbolic.evaluation import (
    RELATIONS,
    Assumptions,
    Evaluator,
    as_data,
    compiled,
    dims_within,
    evaluated,
    holds,
    specialized,
    text_of,
)
from fuseplan.symbolic.integers import (
    Sizes,
    SymInt,
    are_identical,
    broadcast,
    dims_in,
    is_assuming,
    maximum,
    minimum,
    symbol,
    value_of,
)

__all__ = [
    "RELATIONS",
    "Assumptions",
    "Evaluator",
    "Sizes",
    "SymInt",
    "are_identical",
    "as_data",
    "broadcast",
    "compiled",
    "dims_in",
    "dims_within",
    "evaluated",
    "holds",
    "is_assuming",
    "maximum",
    "minimum",
    "specialized",
    "symbol",
    "text_of",
    "value_of",
]
