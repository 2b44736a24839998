"""Human-readable output about a run: the page of `samestep report`, and an export's model card."""
