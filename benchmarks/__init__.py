"""hpcshard beside its peers. Run ``make bench``; docs/performance.rst gives the method."""
