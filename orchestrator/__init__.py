"""trimtab's control plane."""

__version__ = "0.2.0"  # the wheel, the chart and the images' tags all take it from here
