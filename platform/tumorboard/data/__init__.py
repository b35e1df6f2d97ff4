"""Reads a data source and produces preprocessed pixel arrays and a train/test split.

The data flows through these modules in order:

1. `sources` lists a directory, label table or archive as a `manifest.Manifest`, with one entry per slice.
2. `decoder` opens each file with the matching reader in `formats`, which returns upright slices.
   `sequences` combines the MRI sequences of a study into one such scan.
3. `preprocessing` crops, resizes and rescales each slice, and `dataset` caches the results as arrays.
4. `splits` assigns whole patient groups to the test set and to the validation folds.

At prediction time there are no labels, and `cases` replaces the manifest.

Loading a search space imports `augmentation`, `class_names`, `options` and `splits`, so these modules
must not import torch.
"""
