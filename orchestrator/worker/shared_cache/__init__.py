"""The KV tier that all workers share: its stores, and the client through which LMCache uses them."""
