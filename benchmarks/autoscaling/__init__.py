"""Judges the autoscaler on workloads that it has not seen, beside the best fixed pools and the HPA's rule."""
