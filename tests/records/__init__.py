"""One record for each public name. The rule tests, the compiler checks and the manual read them."""

from tests.records import (
    container,
    conversions,
    decoding,
    dense,
    ordering,
    pairs,
    rearranging,
    recurrent,
    reductions,
    tables,
    transforms,
)

# In the order of the manual, where each one's docstring is a heading.
FAMILIES = [
    container,
    conversions,
    reductions,
    transforms,
    ordering,
    rearranging,
    pairs,
    tables,
    recurrent,
    decoding,
    dense,
]
RECORDS = [record for family in FAMILIES for record in family.RECORDS]
SMALL = [case for record in RECORDS for case in record.small]
LARGE = [case for record in RECORDS for case in record.large]
