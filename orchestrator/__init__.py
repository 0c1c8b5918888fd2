"""trimtab's control plane."""
