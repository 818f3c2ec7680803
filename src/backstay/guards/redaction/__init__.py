"""`Redact`: masking secrets wherever they could leave a run."""
