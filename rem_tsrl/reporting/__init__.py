"""Statistics, figures and pages that compare runs."""
