"""Everything that is particular to robots: data sets, simulators, policies with an action head, and embodiments."""
