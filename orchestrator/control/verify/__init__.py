"""`trimtab verify`: real requests, and what the metrics show of their way."""
