"""Each request's record, and what follows from it: usage, cost, token budgets and lanes. No I/O and no clock."""
