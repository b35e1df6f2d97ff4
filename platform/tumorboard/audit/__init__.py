"""The dataset audit: finds images that would leak across a split, label errors and shortcuts.

`inspection.audit_dataset` is the entry point. A row is an image's index in the manifest. A link is a pair
of rows: a record of a structured array with the fields `first` and `second`.
"""
