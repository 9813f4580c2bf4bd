"""Which model for which task: small models of equal budget on the generated tasks."""
