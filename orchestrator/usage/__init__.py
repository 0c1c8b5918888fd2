"""Each request's record, the usage and cost that follow from it, and the database that keeps both."""
