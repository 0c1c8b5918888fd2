"""The handoff of a prompt's KV from prefill to decode: one reader for each ticket, and only while its lease lasts."""
