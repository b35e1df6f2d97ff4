"""The steps between training and deployment: external evaluation, explanation scoring and promotion."""
