"""A seeded simulation of hosts, a link and a machine, which drives the real scheduler in simulated time."""
